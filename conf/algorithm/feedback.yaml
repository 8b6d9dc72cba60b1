name: feedback

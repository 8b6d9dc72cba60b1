"""What outlasts every run: champions, the gate's tries, and the splits."""

"""What a search is given: a store and models that replay its requests when it resumes."""

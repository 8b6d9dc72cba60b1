"""A text-to-SQL agent for tasks in Spider's format."""

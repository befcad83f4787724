"""`task: generate`: a text for a prompt."""

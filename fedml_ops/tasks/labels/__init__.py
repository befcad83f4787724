"""The tasks that choose among declared labels."""

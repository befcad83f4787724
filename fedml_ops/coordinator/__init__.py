"""Runs the rounds. Nothing here can import a module that sees a record."""

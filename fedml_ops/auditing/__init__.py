"""Canaries, the attack that looks for them, and what its success proves."""

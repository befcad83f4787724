"""A file becomes columns of text. What it reads is private, and stays at the site."""

"""One run from its file to its result. This is where the two sides meet."""

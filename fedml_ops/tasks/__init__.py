"""What is learned. Each task is a package."""

"""What every package may use: errors, schemas, files, text and processes."""

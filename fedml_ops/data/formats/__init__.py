"""File formats. Each reader yields the wanted cells of every row, as strings."""

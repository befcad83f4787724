"""What crosses the wire between a coordinator and its sites. It holds no record."""

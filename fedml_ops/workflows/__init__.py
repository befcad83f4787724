"""The jobs behind the commands: what wires data, federation and tracking together."""

"""The gate, certificates and packaging."""

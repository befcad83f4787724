"""The gate, certificates, packaging and serving."""

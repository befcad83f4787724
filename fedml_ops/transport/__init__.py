"""How bytes reach the sites: within one process, or over Flower."""

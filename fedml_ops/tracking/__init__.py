"""Writing runs to MLflow, and their plots and privacy records."""

"""MLflow: its store, its runs, their plots and their privacy records."""

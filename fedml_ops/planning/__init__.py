"""What a run will need and reach, from public facts alone. It imports neither torch nor MLflow."""

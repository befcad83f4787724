"""An Optuna study under a privacy budget, with its Pareto front."""

"""Accountants, calibration, noise, budgets and the ledger. No models and no MLflow."""

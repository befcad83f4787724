"""Trained models, scored side by side at the sites."""

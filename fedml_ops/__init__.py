"""Federated LoRA fine-tuning with differential privacy."""

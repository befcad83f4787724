"""What users write: pipelines, policies, site files and settings."""

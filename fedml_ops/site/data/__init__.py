"""Readers, stable splits, partitioners and the synthetic vitals cohort."""

"""The page on which a privacy officer sees each hospital's budget. MLflow keeps a current copy."""

from fedml_ops.tracking.budget_page.publishing import about_experiment, page_path, refresh

__all__ = ["about_experiment", "page_path", "refresh"]

"""A site's own model, tuned on its records without noise. Nothing here leaves the site."""

"""Looking after a site or a store: checks, budgets, backups and servers."""

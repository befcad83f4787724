"""All that remembers a record: units, splits, the ledger, journals, the cache and local steps."""

"""The shapes of config files, plans, messages and round records. No arithmetic, no torch."""

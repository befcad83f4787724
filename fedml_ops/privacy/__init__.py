"""The mathematics: accountants, calibration, noise and budgets. It stores nothing."""

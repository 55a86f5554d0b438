"""This process among the others: joining them, barriers, signals, and XLA's options and cache."""

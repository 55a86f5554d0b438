"""Scaling laws: fitting one to runs, and the best model for a budget. See docs/forecasts.md."""

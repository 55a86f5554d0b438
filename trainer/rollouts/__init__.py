"""Batches that the model writes itself, and their rewards. `rewards.py` needs no JAX."""

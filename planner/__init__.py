"""Arithmetic on a config. Nothing here imports JAX."""

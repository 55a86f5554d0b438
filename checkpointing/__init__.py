"""Restoring, saving and rolling back the state of a run. `info.py` needs no JAX."""

"""Hugging Face's files and `config.json`, checked without JAX. `models/hub/` moves the weights."""

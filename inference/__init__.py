"""A trained model: loading, generating and exporting. Importing this package does not import JAX."""

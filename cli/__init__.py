"""The `meshrun` program: a thin file for each command. JAX is imported only inside those that need it."""

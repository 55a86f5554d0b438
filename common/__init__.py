"""What every other folder uses: errors, paths, storage, plug-ins and tables. Nothing here imports JAX."""

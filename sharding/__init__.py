"""The mesh, and how arrays lie on it. Models name only logical axes, which this package maps."""

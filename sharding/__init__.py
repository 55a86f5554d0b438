"""The mesh, and how arrays lie on it. Only this package names mesh axes."""

"""The pilot run for a cluster. Each module measures one thing on every process, and judges the figures."""

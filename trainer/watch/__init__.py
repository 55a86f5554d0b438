"""What a run shows of itself: its gauges, its progress, and profiles."""

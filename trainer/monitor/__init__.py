"""What a run shows of itself: its metrics, its progress, and profiles."""

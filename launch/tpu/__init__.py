"""Jobs on Cloud TPU."""

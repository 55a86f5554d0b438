"""The agents that start and restart a job on hosts that have no scheduler."""

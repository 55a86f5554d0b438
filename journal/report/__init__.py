"""`meshrun report`: runs as one HTML page."""

"""`meshrun report`: runs as one HTML page."""

from .output import write_report

__all__ = ["write_report"]

"""A sweep's configs: a grid of values over one config, or a ladder of its sizes."""

from .grid import Grid, Point, make_grid

__all__ = ["Grid", "Point", "make_grid"]

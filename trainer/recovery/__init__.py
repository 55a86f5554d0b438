"""The guards that notice a fault, and the way back from it."""

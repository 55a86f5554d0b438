"""The guards that notice a hang, a slow host, or silent data corruption."""

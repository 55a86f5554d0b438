"""The guards that notice a fault: hangs, loss spikes and silent data corruption."""

"""The attention kernels. `dispatch.py` picks one, and `plain.py` has their reference."""

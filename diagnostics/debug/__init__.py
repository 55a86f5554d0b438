"""`meshrun debug`: replays a step, and finds the operation that first made a NaN or an infinity."""

"""From stored tokens to batches on devices. Batch N is a function of the seed, N and the data."""

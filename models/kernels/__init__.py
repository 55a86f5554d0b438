"""The operations that need more care than a compiler gives them. Each is tested against a plain form."""

"""The parts that families are made of. They name logical axes, never mesh axes."""

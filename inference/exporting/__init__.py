"""A model as a Hugging Face folder or a PEFT adapter."""

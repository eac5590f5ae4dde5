"""Reading a model's files: its configuration and its tensors."""

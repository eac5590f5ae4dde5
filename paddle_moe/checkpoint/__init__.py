"""Reading a model's files: where they are, its configuration, and its tensors."""

"""GGUF files: their container, block types, config, tensor names and tokenizer."""

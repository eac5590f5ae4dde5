"""The engine behind `LLM`: continuous batching over a paged KV cache."""

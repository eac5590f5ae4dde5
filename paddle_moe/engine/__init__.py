"""Continuous batching over a paged cache, under `LLM`."""

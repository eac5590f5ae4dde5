"""An OpenAI-compatible HTTP server on `LLM`."""

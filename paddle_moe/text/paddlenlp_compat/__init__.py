"""Reads the tokenizers and chat templates that PaddleNLP saves, without importing PaddleNLP."""

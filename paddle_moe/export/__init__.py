"""Saves a model in its packed formats, optionally calibrated. It holds one layer at a time."""

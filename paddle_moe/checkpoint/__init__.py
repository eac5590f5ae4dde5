"""Finding, reading, sizing and loading a model's files."""

"""Reads the folders that `paddle-moe export` writes. docs/export.md describes their format."""

"""Builds paddle_moe._native with ninja. docs/install.md lists the settings.

Paddle's own builder cannot be used: it gives every file the same flags, where each instruction set
needs its own, swallows compile errors, and writes the build machine's paths into the library.
"""

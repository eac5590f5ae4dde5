"""Chooses the kernel variants and vendor libraries that are right and faster on the user's card."""

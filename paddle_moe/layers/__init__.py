"""The one decoder stack that every family runs on."""

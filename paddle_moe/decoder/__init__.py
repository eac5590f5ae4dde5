"""The inference stack that every model family runs on."""

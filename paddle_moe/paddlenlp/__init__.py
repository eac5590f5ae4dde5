"""The plug-in for PaddleNLP, and the only package here that imports it."""

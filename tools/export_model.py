"""Replaces PaddleNLP's llm/predict/export_model.py by running `paddle-moe export`."""

import sys

from paddle_moe.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))

"""Replaces PaddleNLP's llm/predict/predictor.py by running `paddle-moe predict`."""

import sys

from paddle_moe.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))

"""Mean KL divergence from transformers in float32, over the whole vocabulary.

It needs torch and transformers beside paddle_moe:

    python -m tools.accuracy MODEL TEXT_FILE [TEXT_FILE ...]
"""

import argparse
from pathlib import Path
from typing import Any

from paddle_moe import LLM
from tests.support.real_models import log_softmax, mean_kl
from tools.make_expectations import load_oracle, logits

SETTINGS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "default": {},
    "a8w8": {"quant_type": "a8w8"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=512, help="from the start of each text")
    arguments = parser.parse_args()

    oracle = load_oracle(arguments.model)
    for setting, options in SETTINGS.items():
        with LLM(arguments.model, **options) as llm:
            assert llm.tokenizer is not None
            for path in arguments.texts:
                ids = llm.tokenizer.encode(path.read_text(encoding="utf-8-sig"))[: arguments.tokens]
                divergence = mean_kl(log_softmax(logits(oracle, ids)), log_softmax(llm.logits(ids)))
                print(
                    f"{setting:8} {path.name:24} {len(ids):5} tokens   KL {divergence:.2g}",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""Exports tiny models. Run as a module with a format version, it stores that version's fixture."""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from paddle_moe import LLM
from paddle_moe.decoder.weights import Precision
from paddle_moe.export.writer import export_model
from paddle_moe.ops.device import Device
from tests.support import quantized_models, tiny_models

PROMPT = tiny_models.PROMPT[:12]
_SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": True,
}


def export(source, output, quant_type=None, windows=None):
    export_model(source, output, Precision(Device.named("cpu"), quant_type), windows)
    return output


def logits(model, **options):
    with LLM(model, **{"dtype": "float32"} | options) as llm:
        return llm.logits(PROMPT)


def _store_fixture(version):
    with tempfile.TemporaryDirectory() as root:
        sources, stored = Path(root, "sources"), Path(root, "stored")
        kinds = {"granite": "a8w4", "deepseek_v3": "weight_only_int4", "llama_biased": None}
        for name, quant_type in kinds.items():
            changes = {"num_hidden_layers": 1}
            tensors = tiny_models.weights(name, changes)
            source = tiny_models.write(name, sources / name, config=changes, tensors=tensors)
            export(source, stored / name, quant_type)
        for name in ("gptq_act_order", "fp8_block"):
            with mock.patch.dict(quantized_models.SIZES, **_SMALL):
                format = quantized_models.FORMATS[name]
                export(quantized_models.write("llama", sources / name, format)[0], stored / name)
        for folder in stored.iterdir():
            np.save(folder / "logits.npy", logits(folder)[-2:])
        shutil.make_archive(tiny_models.DATA / f"exported_version_{version}", "zip", stored)


if __name__ == "__main__":
    _store_fixture(sys.argv[1])

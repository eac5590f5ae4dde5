"""Every layout of a checkpoint, seen as the one that the decoder stack asks for: Hugging Face's,
with a tensor for each projection of each expert."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from paddle_moe.checkpoint.config import CheckpointError
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.layers.decoder import EMBEDDING_NAME, HEAD_NAME
from paddle_moe.layers.spec import DecoderSpec

# Old checkpoints store what the config already says.
_ROTARY_TABLES = ".rotary_emb."


def _unfuse(
    name: str, tensor: StoredTensor, spec: DecoderSpec
) -> Iterator[tuple[str, StoredTensor]]:
    start, _, last = name.rpartition(".")
    owner, _, projection = start.rpartition(".")
    columns = (spec.hidden,) if last == "weight" else ()
    if projection == "qkv_proj":  # for each KV head in turn: its queries, its key and its value
        queries = spec.heads // spec.kv_heads * spec.key_width
        rows = np.arange(spec.kv_heads * (queries + spec.key_width + spec.value_width))
        tensor.expect_shape((len(rows), *columns))
        parts = np.hsplit(rows.reshape(spec.kv_heads, -1), [queries, queries + spec.key_width])
        for part, part_rows in zip("qkv", parts, strict=True):
            yield f"{owner}.{part}_proj.{last}", tensor.select(part_rows.ravel())
    elif projection == "gate_up_fused_proj" and len(tensor.shape) == len(columns) + 1:
        half = tensor.shape[0] // 2
        yield f"{owner}.gate_proj.{last}", tensor.select(range(half))
        yield f"{owner}.up_proj.{last}", tensor.select(range(half, tensor.shape[0]))
    elif projection == "experts" and spec.experts and last in ("gate_up_proj", "down_proj"):
        names, shape = ["down_proj"], (spec.hidden, spec.experts.width)
        if last == "gate_up_proj":
            names, shape = ["gate_proj", "up_proj"], shape[::-1]
        tensor.expect_shape((spec.experts.count, len(names) * shape[0], shape[1]))
        for index in range(spec.experts.count * len(names)):
            expert, part_index = divmod(index, len(names))
            own = range(index * shape[0], (index + 1) * shape[0])
            yield f"{start}.{expert}.{names[part_index]}.weight", tensor.select(own)
    elif last == "e_score_correction_bias" and tensor.shape[:-1] == (1,):
        yield name, replace(tensor.transpose(), shape=tensor.shape[1:])
    else:
        yield name, tensor


class TensorNames:
    def __init__(self, stored: dict[str, StoredTensor], spec: DecoderSpec, model_type: str) -> None:
        # PaddleNLP names its tensors after the family, and its matrices are [inputs, outputs].
        from_paddlenlp = any(name.startswith(f"{model_type}.") for name in stored)
        self._prefix = f"{model_type}." if from_paddlenlp else "model."
        self._renames = spec.renames
        self.tensors: dict[str, StoredTensor] = {}
        for stored_name, tensor in stored.items():
            name = self._stack_name(stored_name)
            if _ROTARY_TABLES in name or name.startswith(spec.unused):
                continue
            if from_paddlenlp and tensor.block_scales:
                raise CheckpointError(f"{tensor.path}: FP8 is read in Hugging Face's layout only")
            if from_paddlenlp and len(tensor.shape) == 2 and name != EMBEDDING_NAME:
                is_embedding = tensor.shape == (spec.vocabulary, spec.hidden)
                if name == HEAD_NAME and spec.tied_embeddings and is_embedding:
                    if f"{self._prefix}embed_tokens.weight" in stored:
                        continue
                else:
                    tensor = tensor.transpose()
            for part_name, part in _unfuse(name, tensor, spec):
                if other := self.tensors.get(part_name):
                    raise CheckpointError(
                        f"{tensor.path}: {tensor.name} and {other.name} are the same weight"
                    )
                self.tensors[part_name] = part
        if (
            spec.tied_embeddings
            and HEAD_NAME in self.tensors
            and EMBEDDING_NAME not in self.tensors
        ):
            self.tensors[EMBEDDING_NAME] = self.tensors.pop(HEAD_NAME)

    def _stack_name(self, name: str) -> str:
        if name.startswith(self._prefix):
            name = "model." + name.removeprefix(self._prefix)
        for old, new in self._renames.items():
            name = name.replace(old, new)
        return name

    def stored_name(self, name: str) -> str:
        """What this checkpoint would call a tensor that it lacks."""
        for old, new in reversed(self._renames.items()):
            name = name.replace(new, old)
        return name.replace("model.", self._prefix, 1)

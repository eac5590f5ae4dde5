"""Estimates the weights' memory from config.json alone, and suggests settings that would fit."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

import numpy as np

from paddle_moe import host, ops
from paddle_moe.checkpoint.exported.manifest import Manifest, matrix_names
from paddle_moe.checkpoint.quantized.methods import Method, read_method
from paddle_moe.checkpoint.tensor_names import TensorNames
from paddle_moe.checkpoint.text_model import spellings
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import Config
from paddle_moe.decoder.plan import MIN_STATE_SLOTS
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Matrix, Precision, Vector
from paddle_moe.formats import CPU_ONLY_QUANT_TYPES, QUANT_TYPES, check_gpu_format
from paddle_moe.ops.device import Device
from paddle_moe.ops.exact_formats import QuantizedPart
from paddle_moe.ops.quantized_rows import Encoding
from paddle_moe.parallel.layout import Layout, divisors
from paddle_moe.parallel.ranks import Ranks

# Room for a step's activations and a small KV cache.
_WORKING_BYTES = 256 << 20
_MAX_RANKS = 1024


@dataclass(frozen=True)
class Footprint:
    config: Config
    quant_type: str | None
    dtype: str | None
    layout: Layout

    def _decoder(self) -> Decoder:
        precision = Precision(Device.named("cpu"), self.quant_type, self.dtype)
        return Decoder(describe(self.config), precision, Ranks.unconnected(self.layout))

    def working_bytes(self) -> int:
        """The least that a rank needs beside the weights."""
        return _WORKING_BYTES + MIN_STATE_SLOTS * self._decoder().state_bytes

    def weight_bytes(self, on_gpu: bool = False) -> int:
        """The memory for rank 0's shard, the largest, in the CPU's packing. A GPU's is similar."""
        decoder = self._decoder()
        if manifest := Manifest.read(self.config):
            return self._exported_bytes(manifest, decoder.precision, on_gpu)
        is_float32 = self.config.get("dtype", self.config.get("torch_dtype")) == "float32"
        floats = "float32" if is_float32 else "bfloat16"
        method = read_method(self.config)
        matrices = [each for each in decoder.parameters() if isinstance(each, Matrix)]
        gates = [matrix for matrix in matrices if matrix.precision.exact_activations]
        embedding = [source.parameter for source in decoder.embedding_sources()]
        usually_floats: Set[Matrix | Vector] = {*embedding, decoder.head, *gates}
        if method and method.only_experts:
            experts = ((moe.gate_up, moe.down) for moe in decoder.moe_layers.values())
            usually_floats = set(matrices).difference(*experts)
        encodings = self._expected_encodings(decoder, method) if method else {}
        for matrix in matrices:
            if matrix not in usually_floats and (encoding := encodings.get(matrix)):
                groups = np.arange(matrix.shape[-1]) // encoding.group
                matrix.stored_types = {QuantizedPart.of(encoding, groups)}
            else:
                matrix.stored_types = {floats}
        return decoder.nbytes

    def _expected_encodings(
        self, decoder: Decoder, method: Method
    ) -> dict[Matrix, Encoding | None]:
        """A matrix that several tensors fill counts as the first of them."""
        if not method.is_excluded and not method.listed_encodings:
            matrices = (each for each in decoder.parameters() if isinstance(each, Matrix))
            return dict.fromkeys(matrices, method.typical_encoding)
        names, encodings = TensorNames({}, decoder.spec, self.config), {}
        for source in decoder.sources():
            if isinstance(matrix := source.parameter, Matrix) and matrix not in encodings:
                module = names.stored_name(source.name).removesuffix(".weight")
                encodings[matrix] = method.expected_encoding(spellings(module))
        return encodings

    def _exported_bytes(self, manifest: Manifest, precision: Precision, on_gpu: bool) -> int:
        """Matrices that are mapped from the file need no memory of their own."""
        check_gpu_format(manifest.quant_type if on_gpu else None)
        spec, precision = describe(self.config), manifest.applied_to(precision)
        whole, total = matrix_names(Decoder(spec, precision)), 0
        shards = matrix_names(Decoder(spec, precision, Ranks.unconnected(self.layout)))
        for (stored, name), shard in zip(whole.items(), shards, strict=True):
            if on_gpu or shard.shape[-2:] != stored.shape[-2:]:
                format = manifest.format_of(name) if name in manifest.formats else shard.format
                size = ops.PackedWeight.size(stored.shape, format, precision.device)
                total += size * math.prod(shard.shape) // math.prod(stored.shape)
        return total

    def require(self, weight_bytes: int, available: int, on_gpu: bool) -> None:
        """Raises MemoryError if the weights do not fit, naming a format and a layout that would."""
        if (total := weight_bytes + self.working_bytes()) <= available:
            return
        advice = ""
        for choices in (self._smaller_formats(on_gpu), self._larger_layouts()):
            for name, other in choices:
                if (needed := other.weight_bytes(on_gpu) + other.working_bytes()) <= available:
                    advice += f"; {name} would need {needed / 1e9:.2f} GB"
                    break
        what = "the model" if self.layout.size == 1 else "each rank's part of the model"
        host.require_memory(total, available, what, advice)

    def _smaller_formats(self, on_gpu: bool) -> Iterator[tuple[str, "Footprint"]]:
        for name in () if Manifest.read(self.config) else QUANT_TYPES:
            if name != self.quant_type and not (on_gpu and name in CPU_ONLY_QUANT_TYPES):
                yield f"quant_type {name}", replace(self, quant_type=name)

    def _larger_layouts(self) -> Iterator[tuple[str, "Footprint"]]:
        max_tensor, size = describe(self.config).max_tensor_parallel_degree, self.layout.size
        while size <= _MAX_RANKS:
            tensor = next(degree for degree in divisors(size) if degree <= max_tensor)
            if (layout := Layout(tensor, size // tensor, size)) != self.layout:
                yield f"each of {size} cards or hosts, with {layout},", replace(self, layout=layout)
            size *= 2

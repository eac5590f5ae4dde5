"""What an exported folder's config.json says about its weights, and how they are named."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from paddle_moe.config import Config
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Matrix, Precision
from paddle_moe.formats import EXPORT_METHOD, QUANT_TYPES
from paddle_moe.ops.exact_formats import GROUPWISE, GroupwiseFormat
from paddle_moe.ops.native import library

FORMAT_VERSION = 1
WEIGHTS_FILE = "model.safetensors"
SECTION = "quantization_config"


@dataclass(frozen=True)
class Manifest:
    quant_type: str | None
    formats: Config
    """The packed format of each matrix, by its name."""

    @classmethod
    def read(cls, config: Config) -> "Manifest | None":
        """None if the model is not an exported one."""
        section = config.section(SECTION)
        if section.get("quant_method") != EXPORT_METHOD:
            return None
        if (version := section.count("format_version")) > FORMAT_VERSION:
            reason = f"{version} needs a later paddle_moe; this one reads {FORMAT_VERSION}"
            raise section.refuse("format_version", reason)
        quant_type = section.choice("quant_type", QUANT_TYPES) if "quant_type" in section else None
        return cls(quant_type, section.section("formats"))

    @staticmethod
    def describe(decoder: Decoder) -> dict[str, Any]:
        """The section to write for a decoder of one rank."""
        return {
            "quant_method": EXPORT_METHOD,
            "format_version": FORMAT_VERSION,
            "quant_type": decoder.precision.quant_type,
            "formats": {name: matrix.format for matrix, name in matrix_names(decoder).items()},
        }

    def format_of(self, name: str) -> str:
        format = self.formats.get(name)
        try:
            library.cpu_packed_bytes(format, 1, 1)
            if format.startswith(GROUPWISE):
                GroupwiseFormat.parse(format)
        except (ValueError, TypeError):
            raise self.formats.refuse(name, f"must be a packed format, got {format!r}") from None
        return format

    def applied_to(self, precision: Precision) -> Precision:
        if precision.quant_type not in (None, self.quant_type):
            kind = f"as {self.quant_type}" if self.quant_type else "without a quant_type"
            raise ValueError(
                f"the model was exported {kind}; "
                f"for quant_type {precision.quant_type}, use or export the original model"
            )
        return replace(precision, quant_type=self.quant_type)


def matrix_names(decoder: Decoder) -> dict[Matrix, str]:
    """A matrix is named after its first tensor. A number tells apart two that share one."""
    names: dict[Matrix, str] = {}
    seen: Counter[str] = Counter()
    for source in decoder.sources():
        if isinstance(source.parameter, Matrix) and source.parameter not in names:
            names[source.parameter] = f"{source.name}.packed_{seen[source.name]}"
            seen[source.name] += 1
    return names

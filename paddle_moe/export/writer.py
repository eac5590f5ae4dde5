"""Writes an exported folder. docs/export.md describes its format."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from paddle_moe.checkpoint.exported.manifest import SECTION, WEIGHTS_FILE, Manifest, matrix_names
from paddle_moe.checkpoint.loader import OpenCheckpoint, byte_progress, open_checkpoint
from paddle_moe.checkpoint.zoo import describe, read_config
from paddle_moe.config import GENERATION_FILE, Config, ModelFolder
from paddle_moe.decoder.weights import Matrix, Precision, Vector
from paddle_moe.export.calibration import calibrated_matrices
from paddle_moe.export.staging import staged
from paddle_moe.parallel.ranks import Ranks
from paddle_moe.text.tokenizer import TOKENIZER_FILES

_COPIED_FILES = (GENERATION_FILE, *TOKENIZER_FILES)
# Other tools' descriptions of the original weights, which no longer hold.
_DROPPED_KEYS = ("compression_config", "quantization")
_PAGE_BYTES = 4096


def check_source(folder: ModelFolder) -> Config:
    config = read_config(folder)
    describe(config)
    if Manifest.read(config):
        raise ValueError(f"{folder} is exported already; export the original model")
    return config


def _header(entries: dict[str, tuple[str, tuple[int, ...]]]) -> tuple[bytes, dict[str, int], int]:
    """A safetensors header, each tensor's offset in the file, and the file's size.

    The library's writer would need all tensors in memory at once, and does not align them to pages.
    """
    header, starts, end = {}, {}, 0
    for name, (dtype, shape) in entries.items():
        starts[name], end = end, end + math.prod(shape) * (1 if dtype == "U8" else 4)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (starts[name], end)}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _PAGE_BYTES)
    offsets = {name: 8 + len(text) + start for name, start in starts.items()}
    return len(text).to_bytes(8, "little") + text, offsets, 8 + len(text) + end


def _plain_matrices(checkpoint: OpenCheckpoint) -> Iterator[Matrix]:
    reads = defaultdict(list)
    for read in checkpoint.reads:
        reads[read.source.parameter].append(read)
    for matrix, own_reads in reads.items():
        if isinstance(matrix, Matrix):
            matrix.allocate()
            for read in own_reads:
                read.load()
            yield matrix
            matrix.free()


def _write_weights(
    path: Path, checkpoint: OpenCheckpoint, matrices: Iterator[Matrix], progress: bool
) -> None:
    names = matrix_names(checkpoint.decoder)
    vectors = [s for s in checkpoint.decoder.sources() if isinstance(s.parameter, Vector)]
    # Packed sizes are multiples of a cache line, so with the matrices first all stay aligned.
    counts = {matrix: math.prod(matrix.shape[:-2]) for matrix in names}
    entries = {names[m]: ("U8", (count, m.nbytes // count)) for m, count in counts.items()}
    header, offsets, size = _header(entries | {s.name: ("F32", s.shape) for s in vectors})
    if size > (free := shutil.disk_usage(path.parent).free):
        raise OSError(
            f"the export needs {size / 1e9:.2f} GB of disk and {free / 1e9:.2f} GB is free"
        )
    with path.open("wb") as file, byte_progress("exporting", size, progress) as bar:

        def write(name: str, array: np.ndarray) -> None:
            file.seek(offsets[name])
            bar.update(file.write(array.data))

        file.write(header)
        for name in dict.fromkeys(source.name for source in vectors):
            write(name, checkpoint.tensors[name].read().astype(np.float32))
        for matrix in matrices:
            write(names[matrix], np.from_dlpack(matrix.value.data))


def export_model(
    folder: ModelFolder,
    output: Path,
    precision: Precision,
    calibration_windows: np.ndarray | None = None,
    progress: bool = False,
) -> None:
    """`precision` is for the CPU, and `calibration_windows` has token ids [windows, length]."""
    config = check_source(folder)
    spec = describe(config).for_context(None)  # calibration's windows are short
    with (
        open_checkpoint(folder, spec, precision, Ranks()) as checkpoint,
        staged(output, _COPIED_FILES) as stage,
    ):
        for name in _COPIED_FILES:
            if (folder / name).exists():
                (stage / name).write_bytes((folder / name).read_bytes())
        values = {key: value for key, value in config.given.items() if key not in _DROPPED_KEYS}
        values[SECTION] = Manifest.describe(checkpoint.decoder)
        (stage / "config.json").write_text(
            json.dumps(values, indent=2, ensure_ascii=False), "utf-8"
        )
        matrices = (
            _plain_matrices(checkpoint)
            if calibration_windows is None
            else calibrated_matrices(checkpoint, calibration_windows)
        )
        _write_weights(stage / WEIGHTS_FILE, checkpoint, matrices, progress)

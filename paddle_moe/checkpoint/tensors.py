"""Which files hold a folder's weights, and the tensors in them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paddle_moe.checkpoint import pdparams_file, safetensors_file
from paddle_moe.checkpoint.config import CheckpointError, Config
from paddle_moe.checkpoint.stored import StoredTensor

# In order of preference.
SINGLE_FILES = ("model.safetensors", "model_state.pdparams")
INDEX_FILES = tuple(f"{name}.index.json" for name in SINGLE_FILES)


def weight_files(folder: Path) -> list[str]:
    """The names of the files with a folder's weights. Those that an index lists may be missing."""
    for single, index in zip(SINGLE_FILES, INDEX_FILES, strict=True):
        if (folder / single).exists():
            return [single]
        if (folder / index).exists():
            weight_map = Config.read(folder / index).section("weight_map")
            for tensor, name in weight_map.items():
                if not isinstance(name, str) or Path(name).name != name:
                    reason = f"must name a file in the same folder, got {name!r}"
                    raise weight_map.refuse(tensor, reason)
            return sorted({name for _, name in weight_map.items()})
    return []


@contextmanager
def open_tensors(folder: Path) -> Iterator[dict[str, StoredTensor]]:
    """Every tensor by name, in file order."""
    paths = [folder / name for name in weight_files(folder)]
    if not paths:
        raise CheckpointError(f"{folder} has no {' or '.join(SINGLE_FILES)}, whole or in shards")
    for path in paths:
        if not path.exists():
            raise CheckpointError(f"{path} is missing")
    tensors: dict[str, StoredTensor] = {}
    with ExitStack() as files:
        for path in paths:
            reader = pdparams_file if path.suffix == ".pdparams" else safetensors_file
            for tensor in reader.list_tensors(path, files.enter_context(path.open("rb"))):
                if tensor.name in tensors:
                    raise CheckpointError(
                        f"{tensor.name} is in both {tensors[tensor.name].path} and {path}"
                    )
                tensors[tensor.name] = tensor
        yield tensors

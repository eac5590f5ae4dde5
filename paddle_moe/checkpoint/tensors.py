"""Which files hold a folder's weights, and the tensors in them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paddle_moe.checkpoint import pdparams_file, safetensors_file, torch_file
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.checkpoint.text_model import without_towers
from paddle_moe.config import CheckpointError, Config, ModelFolder

# In order of preference.
SINGLE_FILES = ("model.safetensors", "model_state.pdparams", "pytorch_model.bin")
_READERS = {".pdparams": pdparams_file, ".bin": torch_file}


def index_file(single_file: str) -> str:
    return f"{single_file}.index.json"


def _find_weights(folder: Path) -> tuple[list[str], dict[str, str]]:
    """The weight files' names, and the index's map from tensor to file if there is an index."""
    for single in SINGLE_FILES:
        if (folder / single).exists():
            return [single], {}
        if (index := folder / index_file(single)).exists():
            weight_map = Config.read(index).section("weight_map")
            for tensor, name in weight_map.items():
                if not isinstance(name, str) or Path(name).name != name:
                    reason = f"must name a file in the same folder, got {name!r}"
                    raise weight_map.refuse(tensor, reason)
            files = without_towers(dict(weight_map.items()))
            return sorted({*files.values()}), files
    return [], {}


def weight_files(folder: Path) -> list[str]:
    """The names of the files with a folder's weights. Files that an index lists may be missing."""
    return _find_weights(folder)[0]


@contextmanager
def open_tensors(folder: ModelFolder) -> Iterator[dict[str, StoredTensor]]:
    """Every tensor of the text model by name, in file order."""
    if not isinstance(folder, Path):
        from paddle_moe.checkpoint.gguf.folder import GgufFolder  # imports gguf, which is slow

        assert isinstance(folder, GgufFolder)
        with folder.open_tensors() as in_gguf:
            yield in_gguf
        return
    names, weight_map_files = _find_weights(folder)
    paths = [folder / name for name in names]
    if not paths:
        raise CheckpointError(f"{folder} has no {' or '.join(SINGLE_FILES)}, whole or in shards")
    for path in paths:
        if not path.exists():
            raise CheckpointError(f"{path} is missing")
    tensors: dict[str, StoredTensor] = {}
    with ExitStack() as files:
        for path in paths:
            reader = _READERS.get(path.suffix, safetensors_file)
            for tensor in reader.list_tensors(path, files.enter_context(path.open("rb"))):
                # An older shard can keep a tensor that the index now assigns to another shard.
                if (other := tensors.get(tensor.name)) and tensor.name not in weight_map_files:
                    raise CheckpointError(f"{tensor.name} is in both {other.path} and {path}")
                if not other or weight_map_files[tensor.name] == path.name:
                    tensors[tensor.name] = tensor
        yield without_towers(tensors)

"""Makes PaddleNLP's Auto classes return our objects for the families in the zoo."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import paddlenlp.transformers as stock
from paddlenlp.generation import GenerationConfig

from paddle_moe.checkpoint.gguf.parts import SUFFIX
from paddle_moe.checkpoint.locate import locate
from paddle_moe.checkpoint.zoo import family_of
from paddle_moe.config import GENERATION_FILE, CheckpointError, Config, ModelFolder
from paddle_moe.engine.llm import LLM
from paddle_moe.engine.options import Options
from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp.config import read_config, require_same_model
from paddle_moe.paddlenlp.model import ZooModelForCausalLM
from paddle_moe.paddlenlp.tokenizer import ZooTokenizer
from paddle_moe.text.tokenizer import has_tokenizer

# These options change nothing: the hub and the layout are detected, and memory use is always low.
_IGNORED_OPTIONS = ("from_hf_hub", "convert_from_torch", "use_safetensors", "low_cpu_mem_usage")
_DOWNLOAD_OPTIONS = ("cache_dir", "from_aistudio", "revision", "force_download")
_stock_loaders: dict[Any, Any] = {}


class _NotOurs(Exception):
    """The call is left to PaddleNLP's own loader."""


def _zoo_folder(name: Any, options: dict[str, Any]) -> ModelFolder:
    """A folder with the model's config and tokenizer. Pops the download options."""
    try:
        folder = locate(name, weights=False)
        if subfolder := options.pop("subfolder", None):
            if not isinstance(folder, Path):
                raise NotImplementedError(f"{name} is a file, so it has no subfolder")
            folder /= subfolder
        config = Config.read(folder / "config.json")
    except CheckpointError as error:
        if str(name).endswith(SUFFIX):  # PaddleNLP cannot read GGUF, so its error would mislead
            raise
        raise _NotOurs(error) from None
    if not family_of(config):
        raise _NotOurs(f"paddle_moe has no family {config.get('model_type')!r}")
    for key in _DOWNLOAD_OPTIONS:
        if options.pop(key, None) and not Path(name).exists():
            raise NotImplementedError(f"paddle_moe does not support {key}; give {name}'s folder")
    for key in _IGNORED_OPTIONS:
        options.pop(key, None)
    return folder


def _load_config(name: Any, **options: Any) -> Any:
    config = read_config(_zoo_folder(name, options))
    for key, value in options.items():
        setattr(config, key, value)
    return config


def _load_generation_config(name: Any, *arguments: Any, **options: Any) -> GenerationConfig:
    """PaddleNLP would look on its own hub only, and a script then misses some of the EOS ids."""
    if arguments or options:
        raise _NotOurs("the caller says where to look")
    folder = _zoo_folder(name, {})
    if not isinstance(folder, Path):
        return GenerationConfig(**dict(Config.read(folder / GENERATION_FILE).items()))
    return _stock_loaders[GenerationConfig].__func__(GenerationConfig, str(folder))


def _load_tokenizer(name: Any, config: Any = None, **options: Any) -> ZooTokenizer:
    folder = _zoo_folder(name, options)
    if not has_tokenizer(folder):
        raise _NotOurs(f"paddle_moe does not read the tokenizer of {folder}")
    return ZooTokenizer(folder, **options)


def _load_model(
    llm_options: dict[str, Any], name: Any, config: Any = None, **options: Any
) -> ZooModelForCausalLM:
    subfolder = options.get("subfolder")
    folder = _zoo_folder(name, options)
    config = copy.deepcopy(config) if config else read_config(folder)
    dtype = options.get("dtype")
    for key, value in options.items():
        if value is not None:
            if not hasattr(config, key):
                raise NotImplementedError(f"paddle_moe does not support from_pretrained's {key}")
            setattr(config, key, value)
    require_same_model(config, folder)
    defaults: dict[str, Any] = {
        "device": "cpu" if paddle.get_device() == "cpu" else "gpu",
        "dtype": dtype and str(dtype).removeprefix("paddle."),
        "tensor_parallel_degree": degree if (degree := config.tensor_parallel_degree) > 1 else None,
    }
    llm = LLM(str(folder) if subfolder else name, **(defaults | llm_options))
    return ZooModelForCausalLM(llm, config, folder)


def _refuse_inference_model(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "AutoInferenceModelForCausalLM needs paddlenlp_ops. Use `paddle-moe run SCRIPT`, "
        "which handles --inference_model and the other fused-inference flags itself"
    )


def _ours_or_stock(ours: Callable[..., Any], stock_loader: Any) -> Any:
    def from_pretrained(
        cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any
    ) -> Any:
        try:
            return ours(pretrained_model_name_or_path, *args, **options)
        except _NotOurs:  # if PaddleNLP fails too, the traceback gives both reasons
            return stock_loader.__func__(cls, pretrained_model_name_or_path, *args, **options)

    return classmethod(from_pretrained)


def enable(**options: Any) -> None:
    """From now on, `AutoModelForCausalLM`, `AutoConfig` and `AutoTokenizer` load the zoo's families
    through paddle_moe, and all else as before. `options` are those of `Options`."""
    Options(**options)
    loaders: dict[Any, Callable[..., Any]] = {
        stock.AutoConfig: _load_config,
        GenerationConfig: _load_generation_config,
        stock.AutoTokenizer: _load_tokenizer,
        stock.AutoModelForCausalLM: partial(_load_model, options),
    }
    for auto in (*loaders, stock.AutoInferenceModelForCausalLM):
        stock_loader = _stock_loaders.setdefault(auto, vars(auto)["from_pretrained"])
        ours = loaders.get(auto, _refuse_inference_model)
        auto.from_pretrained = _ours_or_stock(ours, stock_loader)


def disable() -> None:
    """Undoes `enable`. What has been loaded keeps working."""
    for auto, stock_loader in _stock_loaders.items():
        auto.from_pretrained = stock_loader

"""A zoo model's config.json as one of PaddleNLP's config objects."""

from functools import cache

from paddlenlp.transformers import PretrainedConfig
from paddlenlp.transformers.auto.configuration import CONFIG_MAPPING

from paddle_moe.checkpoint.text_model import text_config
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import Config, ModelFolder


class ZooConfig(PretrainedConfig):
    pass


@cache
def _config_class(model_type: str) -> type[ZooConfig]:
    """Derives from PaddleNLP's class for the family, if any, so that its models accept it."""
    bases = (CONFIG_MAPPING[model_type],) if model_type in CONFIG_MAPPING else ()
    return type(ZooConfig.__name__, (ZooConfig, *bases), {"model_type": model_type})


def _stored_config(folder: ModelFolder) -> Config:
    return text_config(Config.read(folder / "config.json"))


def read_config(folder: ModelFolder) -> ZooConfig:
    stored = _stored_config(folder)
    defaults = {"tie_word_embeddings": describe(stored).tied_embeddings, "quantization_config": {}}
    values = stored.given | {key: stored.get(key, value) for key, value in defaults.items()}
    return _config_class(stored.get("model_type"))(**values)


def require_same_model(config: PretrainedConfig, folder: ModelFolder) -> None:
    """The engine reads the folder's config, so it cannot follow a change that alters the model."""
    stored, unchanged = _stored_config(folder), read_config(folder).to_dict()
    for key, value in config.to_dict().items():
        changed = Config(stored.given | {key: value}, "the config")
        if value != unchanged.get(key) and describe(changed) != describe(stored):
            raise NotImplementedError(
                f"paddle_moe does not support changing {key}; change it in {stored.origin}"
            )

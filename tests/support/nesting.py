"""Checkpoints that nest their text model beside other towers."""


def flat_config(config):
    """The keys of both levels as one config, which has the text model's `model_type`."""
    return {k: v for k, v in config.items() if k != "text_config"} | config.get("text_config", {})


def nested_like(original, flat):
    """Undoes `flat_config(original)`, and keeps what has been changed in `flat` since."""
    if "text_config" not in original:
        return flat
    inner = original["text_config"]
    outer = {key: flat[key] for key in original if key in flat and key != "model_type"}
    outer = original | {key: value for key, value in outer.items() if key not in inner}
    return outer | {"text_config": {k: v for k, v in flat.items() if k in inner or k not in outer}}


def nested_names(by_tensor, prefix):
    """Renames "model." to `prefix`: "model.language_model." or "language_model.model."."""
    head = "language_model.lm_head." if prefix.startswith("language_model.") else "lm_head."
    renames = {"model": prefix, "lm_head": head}
    parts = ((name.partition("."), value) for name, value in by_tensor.items())
    return {renames[first] + rest: value for (first, _, rest), value in parts}

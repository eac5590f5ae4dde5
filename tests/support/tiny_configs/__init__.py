"""The configs of the tiny models, and the tensors that each implies.

Each module here covers related families. It has `CONFIGS` and `tensor_shapes(name, config)`, and
may have `adjust(tensor, values)` for tensors that need other values than a matrix or a norm.

A module may nest a `text_config`, as published. `CONFIGS` here and the argument of `tensor_shapes`
are then flat, and `stored_config` nests the keys again. `nesting.nested_names` prefixes tensors.
"""

import importlib
import pkgutil

from tests.support.nesting import flat_config, nested_like

_MODULES = {
    name: module
    for found in pkgutil.iter_modules(__path__)
    for module in [importlib.import_module(f"{__name__}.{found.name}")]
    for name in module.CONFIGS
}
CONFIGS = {name: flat_config(module.CONFIGS[name]) for name, module in _MODULES.items()}


def stored_config(name, changes=None):
    return nested_like(_MODULES[name].CONFIGS[name], CONFIGS[name] | (changes or {}))


def tensor_shapes(name, config):
    return _MODULES[name].tensor_shapes(name, config)


def adjust(name, tensor, values):
    module = _MODULES[name]
    return module.adjust(tensor, values) if hasattr(module, "adjust") else values

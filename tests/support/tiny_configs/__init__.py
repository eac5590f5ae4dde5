"""The configs of the tiny models, and the tensors that each implies.

Each module here covers related families. It has `CONFIGS` and `tensor_shapes(name, config)`, and
may have `adjust(tensor, values)` for tensors that need other values than a matrix or a norm.
"""

import importlib
import pkgutil

_MODULES = {
    name: module
    for found in pkgutil.iter_modules(__path__)
    for module in [importlib.import_module(f"{__name__}.{found.name}")]
    for name in module.CONFIGS
}
CONFIGS = {name: module.CONFIGS[name] for name, module in _MODULES.items()}


def tensor_shapes(name, config):
    return _MODULES[name].tensor_shapes(name, config)


def adjust(name, tensor, values):
    module = _MODULES[name]
    return module.adjust(tensor, values) if hasattr(module, "adjust") else values

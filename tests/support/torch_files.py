"""pytorch_model.bin, as `torch.save` writes it, without PyTorch."""

import io
import os
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from unittest import mock

import numpy as np

_STORAGES = {"float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "int64": "Long"}


def _rebuild_tensor_v2(*_):
    raise AssertionError("the checkpoint's code was run")


_rebuild_tensor_v2.__module__ = "torch._utils"
_TORCH, _UTILS = types.ModuleType("torch"), types.ModuleType("torch._utils")
_UTILS._rebuild_tensor_v2 = _rebuild_tensor_v2
for _kind in _STORAGES.values():
    setattr(_TORCH, f"{_kind}Storage", type(f"{_kind}Storage", (), {"__module__": "torch"}))


class _Pickler(pickle.Pickler):
    """Each tensor starts three elements into its storage."""

    def __init__(self, file, archive):
        super().__init__(file, protocol=2)
        self.archive = archive

    def reducer_override(self, value):
        if not isinstance(value, np.ndarray):
            return NotImplemented
        key = str(len(self.archive.namelist()))
        self.archive.writestr(f"model/data/{key}", bytes(3 * value.itemsize) + value.tobytes("A"))
        kind = getattr(_TORCH, f"{_STORAGES[value.dtype.name]}Storage")
        strides = tuple(stride // value.itemsize for stride in value.strides)
        storage = ("storage", kind, key, "cpu", value.size + 3)
        return _rebuild_tensor_v2, (storage, 3, value.shape, strides, False, OrderedDict())

    def persistent_id(self, value):
        return list(value) if isinstance(value, tuple) and value[:1] == ("storage",) else None


def save(tensors, path):
    modules = {"torch": _TORCH, "torch._utils": _UTILS}
    with mock.patch.dict(sys.modules, modules), zipfile.ZipFile(path, "w") as archive:
        _Pickler(data := io.BytesIO(), archive).dump(OrderedDict(tensors))
        archive.writestr("model/data.pkl", data.getvalue())
        archive.writestr("model/byteorder", "little")


class MakesAFolder:
    """If a pickle of it is run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)

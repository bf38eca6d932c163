"""Files that PyTorch wrote before its 1.6, such as the published VoteNets and ENet.

Recent releases read them only with an unpickler that runs any code. A file is five pickles: a magic number, a
version, the writer's system, the content, and the keys of its storages. The storages follow in that order.
"""

import io
import pickle
import pickletools
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
"""How such a file starts."""

STORAGES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


def load_old_tensors(data: bytes) -> Any:
    """The content of such a file, on the CPU."""
    file = io.BytesIO(data)
    *_, content_pickle, keys_pickle = (_next_pickle(file) for _ in range(5))
    unpickler = _Unpickler(content_pickle, bytes_left=len(data) - file.tell())
    content = unpickler.load()
    keys = _Unpickler(keys_pickle, bytes_left=0).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise ValueError("its tensors and its storages differ")
    for key in keys:
        storage = unpickler.storages[key]
        length = int.from_bytes(file.read(8), "little")
        if length != len(storage) or file.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
            raise ValueError("a storage has the wrong length")
    return content


def _next_pickle(file: io.BytesIO) -> bytes:
    """The bytes of one pickle. Unpickling would allocate memory for any length or index that they claim."""
    start = file.tell()
    for opcode, argument, _ in pickletools.genops(file):
        if opcode.name.endswith("PUT") and int(argument or 0) > file.tell():
            raise ValueError("an index is out of range")
    end = file.tell()
    file.seek(start)
    return file.read(end - start)


class _Unpickler(pickle.Unpickler):
    """Builds plain values, tensors, and what `torch.serialization.safe_globals` allows."""

    def __init__(self, data: bytes, bytes_left: int) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")  # for Python 2's strings
        self.bytes_left = bytes_left
        self.storages: dict[str, Tensor] = {}  # flat, and empty until the file's end is read
        self.allowed: dict[str, Any] = {
            **STORAGES,
            "collections.OrderedDict": OrderedDict,
            "_codecs.encode": lambda text, _: text.encode("latin1"),  # how these pickles spell bytes
            "torch._utils._rebuild_tensor": _view,
            "torch._utils._rebuild_tensor_v2": _view,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        for entry in torch.serialization.get_safe_globals():
            if isinstance(entry, tuple):
                self.allowed.setdefault(entry[1], entry[0])
            else:
                self.allowed.setdefault(f"{entry.__module__}.{entry.__qualname__}", entry)

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.allowed:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return self.allowed[f"{module}.{name}"]

    def persistent_load(self, saved_id: Any) -> Tensor:
        _, dtype, key, _, length, view = saved_id
        if key not in self.storages:
            self.bytes_left -= length * dtype.itemsize
            if self.bytes_left < 0:
                raise ValueError("its storages are longer than the file")
            self.storages[key] = torch.empty(length, dtype=dtype)
        if view is None:
            return self.storages[key]
        _, offset, length = view
        return self.storages[key][offset : offset + length]


def _view(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Tensor:
    return storage.as_strided(size, stride, storage.storage_offset() + offset)

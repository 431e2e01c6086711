"""A restricted unpickler for `torch.save` checkpoints. It needs no torch and executes no code from the file."""

import collections
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import mlx.core as mx
import numpy as np

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "FloatStorage": mx.float32,
    "HalfStorage": mx.float16,
    "BFloat16Storage": mx.bfloat16,
    "LongStorage": mx.int64,
    "IntStorage": mx.int32,
    "BoolStorage": mx.bool_,
}


def read_torch_file(path: Path) -> Any:
    """Return the saved state dict, with tensors as MLX arrays. Raises ValueError if the file holds other objects."""
    try:
        if not zipfile.is_zipfile(path):
            return _read_legacy_file(path)
        with zipfile.ZipFile(path) as archive:
            # The archive has PREFIX/data.pkl, which describes the tensors, and PREFIX/data/KEY, their bytes.
            prefix = next(iter(archive.namelist()), "").partition("/")[0]
            description = archive.open(f"{prefix}/data.pkl")
            return _TorchUnpickler(description, lambda key, _: archive.read(f"{prefix}/data/{key}")).load()
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, KeyError) as error:
        raise ValueError(f"{path.name} cannot be read as PyTorch weights ({error})") from error


def _read_legacy_file(path: Path) -> Any:
    """Before torch 1.6, a file was three header pickles, the object, its storages' keys, and then each storage."""
    sizes: dict[str, int] = {}
    contents: dict[str, bytes] = {}

    def read_storage(key: str, size: int) -> bytes:
        sizes[key] = size
        return contents.get(key) or bytes(min(size, path.stat().st_size))

    with path.open("rb") as file:
        magic_number, _, _ = (_TorchUnpickler(file, read_storage).load() for _ in range(3))
        if magic_number != _LEGACY_MAGIC_NUMBER:
            raise pickle.UnpicklingError("unknown format")
        object_offset = file.tell()
        _TorchUnpickler(file, read_storage).load()  # only to learn the storages' sizes
        for key in _TorchUnpickler(file, read_storage).load():
            contents[key] = file.read(8 + sizes[key])[8:]  # after its element count
            if len(contents[key]) != sizes[key]:
                raise EOFError("the file is truncated")
        file.seek(object_offset)
        return _TorchUnpickler(file, read_storage).load()


class _TorchUnpickler(pickle.Unpickler):
    """`read_storage` maps a storage's key and size in bytes to its content."""

    def __init__(self, file: IO[bytes], read_storage: Callable[[str, int], bytes]) -> None:
        super().__init__(file)
        self._read_storage = read_storage

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _rebuild_tensor
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        raise pickle.UnpicklingError(f"unsupported object {module}.{name}")

    def persistent_load(self, description: Any) -> mx.array:
        _, dtype, key, _, element_count, *_ = description
        content = self._read_storage(key, element_count * dtype.size)
        return mx.array(np.frombuffer(content, np.uint8)).view(dtype)


def _rebuild_tensor(
    storage: mx.array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> mx.array:
    last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min((offset, *shape, *strides)) < 0 or last_index >= storage.size:
        raise pickle.UnpicklingError("a tensor exceeds the bounds of its storage")
    return mx.contiguous(mx.as_strided(storage, shape, strides, offset))

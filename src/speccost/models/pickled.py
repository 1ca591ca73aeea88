"""Reads the tensors of a pytorch_model.bin, in which the EAGLE authors publish their heads, without torch.

The file is a zip of raw storages and one pickle. The pickle may name nothing but what rebuilds a tensor, so no
code in it can run.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccost.core.errors import Refusal
from speccost.models.checkpoint import StoredTensor

# By torch's name for a storage: the name that safetensors has for it, and NumPy's.
TYPES = {
    "BFloat16Storage": ("BF16", "bfloat16"),
    "HalfStorage": ("F16", "float16"),
    "FloatStorage": ("F32", "float32"),
    "LongStorage": ("I64", "int64"),
    "IntStorage": ("I32", "int32"),
    "BoolStorage": ("BOOL", "bool"),
}


def pickled_tensors(file: Path) -> dict[str, StoredTensor]:
    """Return the file's tensors by name, or refuse a file that holds anything but plain tensors."""

    def rebuild(storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> StoredTensor:
        (safetensors_type, numpy_type), key = storage

        def read() -> NDArray[Any]:
            with zipfile.ZipFile(file) as archive:
                data, dtype = archive.read(f"{folder}/data/{key}"), np.dtype(numpy_type)
            byte_strides = [dtype.itemsize * stride for stride in strides]
            return np.ndarray(shape, dtype, data, dtype.itemsize * offset, byte_strides)

        return StoredTensor(safetensors_type, shape, read)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == "torch" and name in TYPES:
                return TYPES[name]
            if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
                return rebuild
            if (module, name) == ("collections", "OrderedDict"):
                return OrderedDict
            raise ValueError(f"it holds {module}.{name}, and only plain tensors are read")

        def persistent_load(self, storage: Any) -> Any:
            return storage[1], storage[2]  # its entry of TYPES, and its name in the zip

    try:
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            found = Unpickler(archive.open(f"{folder}/data.pkl")).load()
        return {name: each for name, each in found.items() if isinstance(each, StoredTensor)}
    except Exception as error:  # a damaged pickle can raise anything
        raise Refusal(f"{file.parent}: cannot read {file.name}: {error}. Use a safetensors copy") from None

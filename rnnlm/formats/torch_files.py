"""Reading the tensors of a PyTorch checkpoint, with neither PyTorch nor any of the code that it names."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors

from rnnlm.corpus.text import unreadable
from rnnlm.errors import InputError

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_STORAGES = {"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}
# The keys under which trainers keep the state dict, beside their optimiser's.
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """The tensors of a .pt or .safetensors file, as float32."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        return _read_safetensors(path) if start[8:] == b"{" else _read_pickled(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        if isinstance(error, OSError) and error.errno:
            raise unreadable(path, error) from error
        raise InputError(
            f"{path} is cut short, or is neither safetensors nor a .pt of PyTorch 1.6 or later ({error})"
        ) from error


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    tensors = {
        name: _to_float32(name, entry["dtype"], entry["data"]).reshape(entry["shape"])
        for name, entry in safetensors.deserialize(path.read_bytes())
    }
    with safetensors.safe_open(path, "numpy") as file:
        # safetensors.torch.save_model stores tied tensors once, and says so here.
        return {
            name: tensors[kept] for name, kept in (file.metadata() or {}).items() if kept in tensors
        } | tensors


def _to_float32(name: str, kind: str, content: bytes) -> np.ndarray:
    if kind not in _TYPES:
        raise InputError(f"the tensor {name} does not hold floating-point numbers")
    values = np.frombuffer(content, _TYPES[kind])
    return (values.astype(np.uint32) << 16).view(np.float32) if kind == "BF16" else values.astype(np.float32)


class _Inert(dict[Any, Any]):
    """Stands for any object of a pickle. It keeps the object's attributes, and does nothing."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, items: Any) -> None:
        pass


class _Tensor(NamedTuple):
    storage: tuple[Any, ...]  # ("storage", its type, its file in the archive, its device, its size)
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known: dict[tuple[str, str], Callable[..., Any]] = {
            ("collections", "OrderedDict"): lambda *items: OrderedDict(*items),
            ("torch._utils", "_rebuild_tensor_v2"): lambda *fields: _Tensor(*fields[:4]),
            ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
        }
        return known.get((module, name)) or type(name, (_Inert,), {})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _read_pickled(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(index) as file:
            found = _state_dict(file)
        tensors = {}
        for name, ((_, kind, key, *_), offset, shape, strides) in found.items():
            content = archive.read(f"{index.removesuffix('.pkl')}/{key}")
            values = _to_float32(name, _STORAGES.get(kind.__name__, ""), content)
            # This constructor checks that the view stays inside the storage.
            view = np.ndarray(shape, np.float32, values, 4 * offset, [4 * stride for stride in strides])
            tensors[name] = view.copy()
    if not tensors:
        raise InputError(f"{path} holds no state dict, by itself or under {', '.join(_STATE_DICT_KEYS)}")
    return tensors


def _state_dict(file: IO[bytes]) -> dict[str, _Tensor]:
    saved = _Unpickler(file).load()
    saved = next((saved[key] for key in _STATE_DICT_KEYS if isinstance(saved.get(key), dict)), saved)
    if "_modules" in saved:  # a whole module, as PyTorch's example saves it
        saved = dict(_module_tensors(saved, ""))
    return {name: value for name, value in saved.items() if isinstance(value, _Tensor)}


def _module_tensors(module: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, tensor in (module["_parameters"] | module["_buffers"]).items():
        yield prefix + name, tensor
    for name, child in module["_modules"].items():
        yield from _module_tensors(child, f"{prefix}{name}.")

"""PyTorch tensors as NumPy arrays, and back. Only `view_as_tensor` imports PyTorch."""

import sys
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

# NumPy has no type for a byte of packed values, so a record of one field names it.
_PACKED_TYPES = {"float4_e2m1fn_x2", "float6_e2m3fn_packed", "float6_e3m2fn_packed"}
# The types that only ml_dtypes gives NumPy.
_EXTENSION_PREFIXES = ("bfloat16", "float8_")
_INTEGERS_BY_SIZE = {1: "uint8", 2: "int16"}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def as_dtype(dtype: Any) -> np.dtype[Any]:
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype in _PACKED_TYPES:
        dtype = [(dtype, np.uint8)]
    elif isinstance(dtype, str) and dtype.startswith(_EXTENSION_PREFIXES):
        import ml_dtypes

        dtype = getattr(ml_dtypes, dtype, dtype)
    found: np.dtype[Any] = np.dtype(dtype)
    return found


def get_dtype_name(dtype: np.dtype[Any]) -> str:
    """The inverse of `as_dtype`."""
    return dtype.names[0] if dtype.names and dtype.names[0] in _PACKED_TYPES else dtype.name


def _is_foreign_to_numpy(dtype_name: str) -> bool:
    return dtype_name.startswith(_EXTENSION_PREFIXES) or dtype_name in _PACKED_TYPES


def check_has_local_values(tensor: Any) -> None:
    """Refuses a tensor whose values are not all in this process."""
    if type(tensor) is not sys.modules["torch"].Tensor:
        distributed = sys.modules.get("torch.distributed.tensor")
        if distributed and isinstance(tensor, distributed.DTensor):
            raise TypeError(
                "a DTensor holds only this rank's shard; use its full_tensor() or its to_local()"
            )
    if tensor.is_meta:
        raise TypeError(
            "a tensor on the meta device has no memory; call to_empty(device=...) on its module"
        )


def view_as_numpy(tensor: Any) -> Array:
    """The tensor's own memory if it is on the host, and otherwise a copy."""
    check_has_local_values(tensor)
    if tensor.dtype.itemsize <= 2 and _is_foreign_to_numpy(str(tensor.dtype)[len("torch.") :]):
        integer = getattr(sys.modules["torch"], _INTEGERS_BY_SIZE[tensor.dtype.itemsize])
        bits = tensor.detach().resolve_neg().view(integer)
        return np.asarray(bits.numpy(force=True)).view(as_dtype(tensor.dtype))
    return np.asarray(tensor.numpy(force=True))


def view_as_tensor(array: Array) -> Any:
    """A tensor that shares the memory of a writable array."""
    import torch

    name = get_dtype_name(array.dtype)
    if not _is_foreign_to_numpy(name):
        return torch.from_numpy(array)
    if not hasattr(torch, name):
        raise TypeError(f"PyTorch has no type {name}; view the array as uint8")
    bits = torch.from_numpy(array.view(_INTEGERS_BY_SIZE[array.itemsize]))
    return bits.view(getattr(torch, name))

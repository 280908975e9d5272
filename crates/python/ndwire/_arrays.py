"""What users pass as values and as targets, as NumPy arrays. The native module calls these."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from operator import index
from typing import Any, NamedTuple

import numpy as np

from ._modules import get_state
from ._tensors import (
    Array,
    as_dtype,
    check_has_local_values,
    is_module,
    is_tensor,
    view_as_numpy,
    view_as_tensor,
)
from .errors import InvalidError

_NUMBER_TYPES = frozenset({bool, int, float, complex})
_MAX_EXACT_INTEGER = 2.0**53


class Rows(NamedTuple):
    """Some rows of a tensor or a table: one row of `values` for each of `ids`."""

    ids: Any
    values: Any


class Along(NamedTuple):
    """The sub-tensor that spans `axes`. `index` walks the other axes, the last one fastest."""

    axes: Sequence[int]
    index: int  # type: ignore[assignment]  # It hides a tuple's method of that name.
    values: Any


def to_torch(values: Any) -> Any:
    """A PyTorch copy of an array, or a dict of copies for a dict or a message.

    `torch.from_numpy` makes no copy, but it lacks bfloat16 and the 8-bit floats.
    """
    if isinstance(values, Mapping):
        return {name: to_torch(array) for name, array in values.items()}
    if isinstance(values, Rows):
        return Rows(to_torch(values.ids.view(np.int64)), to_torch(values.values))
    if isinstance(values, Along):
        return values._replace(values=to_torch(values.values))
    return view_as_tensor(np.array(values))


def _list_stacked_dtypes(sequence: Sequence[Any]) -> set[np.dtype[Any] | None]:
    """The types of the arrays in nested sequences, and None if they also have plain numbers."""
    if _NUMBER_TYPES.issuperset(map(type, sequence)):
        return {None} if sequence else set()
    dtypes: set[np.dtype[Any] | None] = set()
    for item in sequence:
        if isinstance(item, list | tuple):
            dtypes |= _list_stacked_dtypes(item)
        else:
            dtypes.add(as_dtype(item.dtype) if getattr(item, "ndim", 0) else None)
    return dtypes


def _stack(sequence: Sequence[Any]) -> Array:
    """One array of a list or a tuple, unless that would change a type or an integer."""
    dtypes = _list_stacked_dtypes(sequence)
    array_dtypes = {dtype.newbyteorder("=") for dtype in dtypes if dtype is not None}
    if len(array_dtypes) <= 1:
        try:
            array = np.asarray(sequence)
        except ValueError as error:
            error.add_note("A list or a tuple becomes one array. Pass several in a dict, by name.")
            raise
        array_dtypes |= {array.dtype.newbyteorder("=")}
    if len(array_dtypes) > 1:
        names = ", ".join(sorted(map(str, array_dtypes)))
        raise TypeError(
            f"a {type(sequence).__name__} becomes one array, but its items have the types {names};"
            " pass them in a dict, each under a name"
        )
    if None in dtypes and array.dtype.kind in "fc" and (abs(array) >= _MAX_EXACT_INTEGER).any():
        for number, stacked in zip(np.array(sequence, object).flat, array.flat, strict=True):
            if isinstance(number, int | np.integer) and int(number) != stacked.item():
                raise TypeError(
                    f"a {type(sequence).__name__} becomes one array of {array.dtype}, which cannot"
                    f" hold the integer {number}; pass integers in an array of their own"
                )
    return array


def as_numpy(value: Any) -> Any:
    if is_tensor(value):
        return view_as_numpy(value)
    if value is None or isinstance(value, str | Mapping):
        raise TypeError(f"an array is needed, not {type(value).__name__}")
    if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; send its data and its mask by name")
    return _stack(value) if isinstance(value, list | tuple) else np.asarray(value)


def as_part(value: Any) -> Any:
    if is_tensor(value):
        if not value.is_sparse:
            return view_as_numpy(value)
        if value.sparse_dim() != 1:
            raise TypeError("a sparse tensor must be sparse in its rows alone")
        value = value.detach().coalesce()
        return Rows(value.indices()[0], value.values())
    return value if isinstance(value, Rows | Along) else as_numpy(value)


def as_dict(value: Any) -> dict[Any, Any] | None:
    """The entries of a mapping, of a module's state or of pairs, as `named_parameters()` gives."""
    if is_tensor(value):
        return None
    if is_module(value):
        return get_state(value)
    if isinstance(value, Iterator):
        pairs = list(value)
        if not (pairs and all(map(_is_named_pair, pairs))):
            raise TypeError(
                "an iterator must give one or more pairs of a name and an array, as"
                " named_parameters() does and parameters() does not"
            )
        return dict(pairs)
    is_pairs = isinstance(value, list | tuple) and value and all(map(_is_named_pair, value))
    return dict(value) if is_pairs or isinstance(value, Mapping) else None


def _is_named_pair(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def packed_copy(array: Array) -> Array:
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def as_ids(ids: Any) -> Array:
    array: Array = np.asarray(ids) if isinstance(ids, list | tuple) else as_numpy(ids)
    if array.dtype.kind in "iu":
        return array.astype(np.int64, order="C", copy=False)
    # NumPy takes an empty list, or one with numbers on both sides of 2**63, for floats.
    if isinstance(ids, Sequence) and array.dtype.kind != "b":
        numbers = np.array(ids, dtype=object)
        if all(-(2**63) <= index(number) < 2**64 for number in numbers.flat):
            return np.asarray(numbers % 2**64, np.uint64)
    raise InvalidError(f"ids must be 64-bit integers, not {array.dtype}")


def as_rows(values: Any, axes: list[int]) -> Array:
    array: Array = as_numpy(values)
    if list(array.shape[: len(axes)]) != axes:
        raise InvalidError(f"the ids have the shape {axes}, but their rows {list(array.shape)}")
    return array.reshape(int(np.prod(axes)), *array.shape[len(axes) :])


def as_target(target: Any) -> Any:
    """A view of the target's own memory, or None."""
    if is_tensor(target):
        check_has_local_values(target)
        # As after any change in place, a backward pass from before it must fail.
        sys.modules["torch"].autograd.graph.increment_version(target)
        is_plain = target.is_cpu and not (target.is_conj() or target.is_neg())
        return view_as_numpy(target) if is_plain else None
    if not isinstance(target, np.ndarray):
        raise TypeError(f"out must hold arrays or tensors, not {type(target).__name__}")
    if not target.flags.writeable:
        raise InvalidError("an array of out is read-only")
    return np.asarray(target)


def describe_target(target: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    return as_dtype(target.dtype), tuple(target.shape)


def assign(target: Any, values: Array) -> None:
    if is_tensor(target):
        target.detach().copy_(view_as_tensor(values))
    else:
        target[...] = values


def as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) or is_tensor(value):
        return value.tolist()
    raise TypeError(f"metadata is JSON, which has no {type(value).__name__}")


def as_bytes(buffer: Any) -> Array:
    view = memoryview(buffer)
    return np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)

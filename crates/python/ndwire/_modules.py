"""The state of PyTorch modules: reading it, its tied tensors and buffers, and loading it."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from ._ndwire import strip_compile_prefix
from ._tensors import Array, check_has_local_values, is_module, is_tensor, view_as_tensor
from .errors import InvalidError


class ModuleSet:
    """Weak references to modules, which need not be hashable. Threads may share it."""

    def __init__(self) -> None:
        self._modules: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def add(self, module: Any) -> None:
        self._modules.pop(id(module), None)
        self._modules[id(module)] = module

    def list_newest_first(self) -> list[Any]:
        modules = (reference() for reference in reversed(self._modules.valuerefs()))
        return [module for module in modules if module is not None]


# Every module that ndwire has read or written. A push finds its gradients' owner here.
known_modules = ModuleSet()


def get_state(module: Any) -> dict[str, Any]:
    known_modules.add(module)
    return dict(module.state_dict(keep_vars=True))


def is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and hasattr(value, "_metadata")


def get_parameters(module: Any) -> dict[str, Any]:
    """Each parameter, under all its names."""
    named = module.named_parameters(remove_duplicate=False)
    return {strip_compile_prefix(name): parameter for name, parameter in named}


def get_buffers(module: Any) -> dict[str, Any]:
    """The entries of the module's state that its forward pass may change."""
    buffers = dict(module.named_buffers(remove_duplicate=False))
    identities = set(map(id, buffers.values()))
    return {
        name: value
        for name, value in get_state(module).items()
        if name in buffers or id(value) in identities or name.endswith("_extra_state")
    }


def count_buffer_writes(module: Any) -> list[tuple[int, int]]:
    """Changes when a buffer is replaced or changed in place, as by BatchNorm's forward pass."""
    return [(id(it), it._version) for it in module.buffers() if not it.is_inference()]


def _identify_memory(value: Any) -> object:
    """Equal for tensors that are the same view of the same memory, and else unique."""
    if not is_tensor(value) or value.layout != sys.modules["torch"].strided or not value.numel():
        return object()
    check_has_local_values(value)
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()


def split_aliases(
    source: object, entries: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The `entries` of `source` with each tied tensor once, and the other names of those.

    One tensor under two names of a plain dict is only an initial value that is used twice.
    """
    if is_module(source):
        entries = {strip_compile_prefix(name): value for name, value in entries.items()}
    elif isinstance(source, Mapping) and not is_state_dict(source):
        return entries, {}
    groups: dict[object, list[str]] = {}
    for name, value in entries.items():
        groups.setdefault(_identify_memory(value), []).append(name)
    aliases = {name: others for name, *others in groups.values()}
    return {name: entries[name] for name in aliases}, aliases


def needs_load_state_dict(module: Any, state: dict[str, Any]) -> bool:
    """Whether writing into the tensors of its `state` would not do what `load_state_dict` does."""
    identities: set[int] = set()
    for submodule in module.modules():
        if submodule._load_state_dict_pre_hooks or submodule._load_state_dict_post_hooks:
            return True
        identities.update(map(id, submodule._parameters.values()))
        identities.update(map(id, submodule._buffers.values()))
    return not identities.issuperset(map(id, state.values()))


def check_loadable(name: str, entry: Any, shape: list[int]) -> None:
    """Refuses, before anything is written, what `load_state_dict` would refuse or ignore."""
    if not is_tensor(entry) or name.endswith("_extra_state"):
        return
    check_has_local_values(entry)
    if not sys.modules["torch"].nn.parameter.is_lazy(entry) and list(entry.shape) != shape:
        raise InvalidError(f'"{name}" of out has the shape {list(entry.shape)}, not {shape}')


def load_state(module: Any, arrays: Iterable[tuple[str, Array]]) -> None:
    tensors = module.state_dict()  # Its metadata has the version of each layer.
    tensors.clear()
    tensors.update((name, view_as_tensor(array)) for name, array in arrays)
    module.load_state_dict(tensors, strict=False)

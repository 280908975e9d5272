"""What a push from PyTorch needs beside its gradients, to match `torch.optim` under DDP."""

import sys
from collections.abc import Iterator
from typing import Any

from ._arrays import as_dict
from ._modules import (
    ModuleSet,
    count_buffer_writes,
    get_buffers,
    get_parameters,
    is_state_dict,
    known_modules,
)
from ._ndwire import strip_compile_prefix
from ._tensors import is_module, is_tensor
from .errors import InvalidError

_PASS_GRADIENTS = "pass {name: p.grad for name, p in net.named_parameters()}"


class PushAdapter:
    """Adapts the pushes of one model handle."""

    def __init__(self, spec: dict[str, Any], is_rule_implicit: bool) -> None:
        self._tensors = {
            strip_compile_prefix(name): tensor
            for tensor in spec["tensors"]
            for name in [tensor["name"], *tensor["aliases"]]
        }
        rule = spec["training"]["rule"]
        self._is_optimizer = isinstance(rule, dict) and "custom" not in rule
        self._has_momentum = self._is_optimizer and rule.get("sgd", {}).get("momentum", 0) > 0
        self._adds = rule != "set"
        self._adds_by_default = is_rule_implicit and rule == "add"
        self._statistics = {name for name in self._tensors if name.endswith("running_mean")}
        self._modules = ModuleSet()
        # By module id, as they were when the module last had the model's buffers.
        self._write_counts: dict[int, list[tuple[int, int]]] = {}

    def track_module(self, value: object) -> None:
        """Notes a module that the model was made from or written into."""
        if is_module(value):
            self._modules.add(value)
            alive = set(map(id, self._modules.list_newest_first()))
            kept = {key: it for key, it in self._write_counts.items() if key in alive}
            self._write_counts = {**kept, id(value): count_buffer_writes(value)}

    def prepare_push(
        self, update: Any, tensor_name: str | None, buffers: Any, out: Any
    ) -> tuple[Any, Any]:
        """Returns the update, and the buffers that go with it."""
        if self._is_optimizer and (is_module(update) or is_state_dict(update)):
            raise InvalidError(
                f"the rule needs gradients, not a module or its state dict; {_PASS_GRADIENTS},"
                " or any plain dict of gradients"
            )
        named = as_dict(update)
        if named is None:
            entries = {tensor_name or "": update}
        elif all(isinstance(name, str) for name in named):
            entries = {name: value for name, value in named.items() if value is not None}
        else:
            return named, buffers  # The caller refuses it.
        module = self._find_source_module(entries, out)
        parameters = {} if module is None else get_parameters(module)
        if self._is_optimizer:
            tracked = self._modules.list_newest_first()[:1]
            _check_not_weights(entries, parameters or next(map(get_parameters, tracked), {}))
            if module is None and buffers is None and not tracked:
                self._check_carries_statistics(entries)
        elif self._adds_by_default and module is not None:
            self._check_not_ascent(entries, module, out)
        if named is not None:
            entries = self._follow_ties(entries, parameters)
        if self._has_momentum:
            entries = {name: self._densify(name, value) for name, value in entries.items()}
        if buffers is None and not self._tensors.keys() <= parameters.keys():
            buffers = module
        if is_module(buffers):
            buffers = self._select_buffers(buffers, entries)
        return entries[tensor_name or ""] if named is None else entries, buffers

    def _get_tensor(self, name: str) -> Any:
        if not name and len(self._tensors) == 1:
            return next(iter(self._tensors.values()))
        return self._tensors.get(strip_compile_prefix(name), self._tensors.get(""))

    def _get_stored_name(self, name: str) -> str | None:
        tensor = self._tensors.get(strip_compile_prefix(name))
        return tensor and tensor["name"]

    def _find_source_module(self, entries: dict[str, Any], out: Any) -> Any:
        """The module that is being trained, or None."""
        nearest = self._modules.list_newest_first()
        if is_module(out):
            nearest.insert(0, out)
        gradients = {strip_compile_prefix(name): value for name, value in entries.items()}
        if any(map(is_tensor, gradients.values())):
            for module in [*nearest, *known_modules.list_newest_first()]:
                if any(gradients.get(name) is it for name, it in _list_gradients(module)):
                    return module
        # The update has copies of the gradients, or comes from torch.autograd.grad. A module that
        # shows no sign of training must not put its old buffers in place of the model's.
        for module in nearest:
            names = {name for name, _ in _list_gradients(module)}
            if names and (self._is_optimizer or (self._adds and names <= gradients.keys())):
                return module
        for module in nearest if self._is_optimizer else []:
            write_counts = count_buffer_writes(module)
            if self._write_counts.get(id(module), write_counts) != write_counts:
                return module
        return None

    def _check_carries_statistics(self, entries: dict[str, Any]) -> None:
        omitted = self._statistics.difference(map(strip_compile_prefix, entries))
        if omitted and any(map(is_tensor, entries.values())):
            raise InvalidError(
                f"the model has running statistics, such as {min(omitted)!r}, but this handle has"
                " not seen the module that updates them; call pull(out=net) first, or pass"
                " buffers=net, or buffers={} to send none"
            )

    def _check_not_ascent(self, entries: dict[str, Any], module: Any, out: Any) -> None:
        holds_weights = any(module is it for it in [out, *self._modules.list_newest_first()])
        gradients = {id(gradient) for _, gradient in _list_gradients(module)}
        if holds_weights and not gradients.isdisjoint(map(id, entries.values())):
            raise InvalidError(
                "the model was given no rule, so it would add these gradients to the module's"
                " weights; make it with an optimizer, such as rule=ndwire.AdamW(), or with"
                " rule=ndwire.Add() if that is intended"
            )

    def _follow_ties(self, entries: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
        """Gives the gradient of a tied parameter to each tensor that the model stores it in.

        A model from a checkpoint may have it under another of its names, or under several.
        """
        names_by_identity: dict[int, list[str]] = {}
        for name, parameter in parameters.items():
            names_by_identity.setdefault(id(parameter), []).append(name)
        ties = [names for names in names_by_identity.values() if len(names) > 1]
        if not ties:
            return entries
        entries = {strip_compile_prefix(name): value for name, value in entries.items()}
        for names in ties:
            pushed = [name for name in names if name in entries]
            stored = [name for name in map(self._get_stored_name, names) if name is not None]
            if pushed and stored:
                gradient = entries[pushed[0]]
                for name in pushed:
                    if self._get_stored_name(name) is None:
                        del entries[name]
                named = set(map(self._get_stored_name, pushed))
                entries.update({name: gradient for name in stored if name not in named})
        return entries

    def _densify(self, name: str, gradient: Any) -> Any:
        """Momentum moves every row in `torch.optim.SGD`, where a push of rows moves only those."""
        if not (is_tensor(gradient) and gradient.is_sparse):
            return gradient
        if (tensor := self._get_tensor(name)) and tensor["partitioning"] == "hashed":
            raise InvalidError(
                f"the sparse gradient {name!r} is for a table, where SGD cannot apply momentum to"
                " every row as torch.optim.SGD does; for the lazy variant, which moves only the"
                " pushed rows, use push_rows or ndwire.Rows"
            )
        return gradient.to_dense()

    def _select_buffers(self, module: Any, entries: dict[str, Any]) -> dict[str, Any]:
        """The module's buffers that the model has and the update does not name."""
        excluded = {None, *map(self._get_stored_name, entries)}
        buffers = get_buffers(module).items()
        return {name: it for name, it in buffers if self._get_stored_name(name) not in excluded}


def _list_gradients(module: Any) -> Iterator[tuple[str, Any]]:
    named = module.named_parameters()
    return ((strip_compile_prefix(name), it.grad) for name, it in named if it.grad is not None)


def _check_not_weights(entries: dict[str, Any], parameters: dict[str, Any]) -> None:
    for name, value in entries.items():
        parameter = parameters.get(strip_compile_prefix(name))
        if isinstance(value, sys.modules["torch"].nn.Parameter) or (
            parameter is not None and is_tensor(value) and _shares_memory(value, parameter)
        ):
            raise InvalidError(
                f"the rule needs gradients, but {name or 'the update'!r} is a parameter's value;"
                f" {_PASS_GRADIENTS}"
            )


def _shares_memory(tensor: Any, parameter: Any) -> bool:
    is_dense = tensor.layout == parameter.layout == sys.modules["torch"].strided
    return bool(is_dense and tensor.data_ptr() and tensor.data_ptr() == parameter.data_ptr())

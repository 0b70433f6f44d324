"""Sees the calls that Python code makes, which is cheap, and hands the few that may write to an
`OpWatch`."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from acss.probe.backward import ModeInBackward, is_called_by_user
from acss.probe.journal import parts_with_memory, tensors_in
from acss.probe.op_watch import Observations, OpWatch
from acss.probe.rounding import coarsest
from acss_kernels.layout import HALF_DTYPES
from acss_kernels.torch_private import (
    compiled_call_count,
    is_compiler_at_work,
    is_operator,
)


class _Call(Enum):
    ONLY_READS = auto()
    GETS_ATTRIBUTE = auto()
    SETS_DATA = auto()
    RUNS_BACKWARD = auto()
    WRITES_FIRST_ARGUMENT = auto()
    NORMALIZES = auto()
    MAY_WRITE = auto()


_OPERATORS = (
    "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
)
_IN_PLACE_OPERATORS = {f"__{name}__" for name in _OPERATORS.split()}
_WRITE_SILENTLY = ("batch_norm", "instance_norm", "fake_quant", "_fused_", "_amp_")
_TELLING_KEYWORDS = ("out", "generator", "max_norm")
_KINDS: dict[Any, _Call] = {}


def _classify(function: Any) -> _Call:
    name = getattr(function, "__name__", "").split(".")[0]
    if name in ("__get__", "__set__"):
        is_data = name == "__set__" and getattr(function.__self__, "__name__", "") == "data"
        return _Call.SETS_DATA if is_data else _Call.GETS_ATTRIBUTE
    if name in ("dim", "size", "numel", "requires_grad_"):
        return _Call.GETS_ATTRIBUTE
    if name in ("backward", "grad"):
        return _Call.RUNS_BACKWARD
    if function is torch.nn.functional.batch_norm:
        return _Call.NORMALIZES
    module = getattr(function, "__module__", None) or ""
    if (
        is_operator(function)
        or module.startswith("torch.distributed")
        or any(part in name for part in _WRITE_SILENTLY)
    ):
        return _Call.MAY_WRITE
    if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return _Call.WRITES_FIRST_ARGUMENT
    return _Call.ONLY_READS


def leaves_behind(roots: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from these gives a gradient."""
    leaves, seen, nodes = [], set(), [root.grad_fn for root in roots]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            nodes += [following for following, _ in node.next_functions]
    return leaves


class CallWatch(TorchFunctionMode):
    def __init__(
        self,
        observations: Observations,
        is_inside_op_watch: bool = False,
        has_handover: bool = False,
    ) -> None:
        super().__init__()
        self._seen, self._is_inside_op_watch = observations, is_inside_op_watch
        self._has_handover, self._compiled_calls = has_handover, compiled_call_count()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return function(*args, **kwargs)
        if (kind := _KINDS.get(function)) is None:
            kind = _KINDS[function] = _classify(function)
        if kind is _Call.GETS_ATTRIBUTE:
            return function(*args, **kwargs)
        if kind is _Call.RUNS_BACKWARD:
            return self._run_backward(function, args, kwargs)
        seen, journal = self._seen, self._seen.journal
        if not seen.in_backward:
            seen.note_leaves(args, kwargs)
        elif is_compiler_at_work() or (journal.has_wrapper and not is_called_by_user()):
            return function(*args, **kwargs)
        if kind is _Call.SETS_DATA:
            journal.note_rebinding(args[0])
        if (kind is not _Call.ONLY_READS or kwargs) and self._may_write(kind, args, kwargs):
            with OpWatch(seen):
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            if not result.requires_grad:
                seen.note_results([result], args, kwargs)
            elif result.dtype in HALF_DTYPES:
                seen.rounding.in_this_step = coarsest(seen.rounding.in_this_step, result.dtype)
        return result

    def _may_write(self, kind: _Call, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the call may change something that the journal has not noted yet."""
        if self._is_inside_op_watch:
            return False
        if kind is _Call.MAY_WRITE or any(kwargs.get(key) is not None for key in _TELLING_KEYWORDS):
            return True
        if kind is _Call.NORMALIZES:
            return kwargs.get("training", True) and not all(map(self._is_safe, args[1:3]))
        writes = kind is _Call.WRITES_FIRST_ARGUMENT or kwargs.get("inplace")
        return bool(writes) and not (args and self._is_safe(args[0]))

    def _is_safe(self, tensor: object) -> bool:
        if not isinstance(tensor, Tensor):
            return tensor is None
        if not tensor.is_leaf:  # a result of this evaluation, since its graph is alive
            return True
        memory, parts = self._seen.journal.memory, list(parts_with_memory(tensor))
        return bool(parts) and all(memory.covers(s) or memory.is_fresh(s) for _, s in parts)

    def _run_backward(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        seen = self._seen
        if self._is_inside_op_watch and not seen.in_backward:
            for leaf in leaves_behind(tensors_in(args[:1])):
                seen.journal.note_leaf(leaf)
        seen.ran_backward = True
        is_unprepared = not (self._has_handover or self._is_inside_op_watch)
        if is_unprepared and compiled_call_count() != self._compiled_calls:
            return function(*args, **kwargs)  # nothing would keep us out of the compiled graphs
        return ModeInBackward(self).run(partial(function, *args, **kwargs))

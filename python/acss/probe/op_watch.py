"""Sees what an evaluation's ops write, and tells the journal first.

`OpWatch` sees every op, in the backward pass and in TorchScript too, but costs a fifth of a small
model's time. `CallWatch` sees only the calls that Python code makes, which is cheap. It hands the
few that may write to an `OpWatch`.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from acss.probe import objects
from acss.probe.journal import Journal, parts_with_memory, tensors_in
from acss.probe.memory import storage_of
from acss.probe.randomness import Randomness, other_threads_clocks
from acss.probe.rounding import Rounding, coarsest
from acss_kernels.layout import HALF_DTYPES
from acss_kernels.native import extension
from acss_kernels.torch_private import TorchDispatchMode, is_operator, written_arguments


class Observations:
    """Where the watches report to."""

    def __init__(self, journal: Journal, randomness: Randomness, rounding: Rounding) -> None:
        self.journal, self.randomness, self.rounding = journal, randomness, rounding
        self.in_backward = self.ran_backward = self.ran_an_op = False
        self.backward_norms: list[Tensor] | None = None  # of its results, when they are wanted
        self.collectives: set[str] = set()  # the names of the ops that talked to other ranks

    def note_results(self, results: Iterable[Tensor], args: Any, kwargs: dict[str, Any]) -> None:
        """A result is a new allocation, unless it is a view of an argument."""
        inputs = {id(storage_of(tensor)) for tensor in tensors_in([args, *kwargs.values()])}
        for result in results:
            if (storage := storage_of(result)) is not None and id(storage) not in inputs:
                self.journal.memory.note_allocation(storage)


class _Op(NamedTuple):
    name: str
    written: list[tuple[int, str]]
    changes_shape: bool
    is_random: bool
    is_collective: bool


@cache
def _describe(op: Any) -> _Op:
    namespace, name = getattr(op, "namespace", ""), op.__name__.split(".")[0]
    arguments, tags = written_arguments(op), getattr(op, "tags", ())
    written = [(at, key) for at, key, is_written in arguments if is_written]
    if "batch_norm" in name and "backward" not in name:  # whose schemas do not say so
        written += [(at, key) for at, key, _ in arguments if key.startswith("running_")]
    if namespace == "c10d" and name.endswith("_"):  # nor do these
        written += [(at, key) for at, key, _ in arguments[:1]]
    if namespace == "fsdp" or name == "record_stream":  # FSDP2 gathers into its own buffers
        written = []
    changes_shape, is_random = (
        torch.Tag.inplace_view in tags,
        torch.Tag.nondeterministic_seeded in tags,
    )
    return _Op(name, written, changes_shape, is_random, namespace == "c10d")


@cache
def _taking_a_generator(op: Any) -> Any:
    """The op, or its overload that differs only by a generator argument. None if there is none."""
    names = {key for _, key, _ in written_arguments(op)} | {"generator"}
    overloads = (getattr(op.overloadpacket, each) for each in op.overloadpacket.overloads())
    return next(
        (o for o in (op, *overloads) if {a[1] for a in written_arguments(o)} == names), None
    )


# The ops whose results, in a backward pass, are mostly gradients and not copies of activations.
_ARITHMETIC = ("mul", "div", "neg", "mm", "bmm", "addmm", "mv", "sum")


class OpWatch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observations: Observations) -> None:
        super().__init__()
        self._seen = observations
        self._last_random_state: Tensor | None = None
        self._clocks: object = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.cond, which compiles its branches, would lose their gradients

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seen, about, kwargs = self._seen, _describe(op), kwargs or {}
        seen.ran_an_op = True
        if about.written:
            self._note_writes(op, about, args, kwargs)
        if about.is_collective:
            seen.collectives.add(about.name)
        result = self._draw(op, args, kwargs) if about.is_random else op(*args, **kwargs)
        if results := list(tensors_in(result)):
            seen.note_results(results, args, kwargs)
            seen.rounding.note_op(about.name, results[0], seen.in_backward)
            if (
                seen.backward_norms is not None
                and seen.in_backward
                and (about.name in _ARITHMETIC or "backward" in about.name)
            ):
                seen.backward_norms += map(
                    torch.linalg.vector_norm, filter(self._is_new_array, results)
                )
        return result

    def _is_new_array(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        is_fresh = storage is not None and self._seen.journal.memory.is_fresh(storage)
        return (
            is_fresh
            and tensor.is_floating_point()
            and 0 not in tensor.stride()
            and tensor.numel() > 1
        )

    def _note_writes(self, op: Any, about: _Op, args: Any, kwargs: dict[str, Any]) -> None:
        if "batch_norm" in about.name:
            flags = [args[at] for at, key, _ in written_arguments(op) if key == "training"]
            if flags == [False]:
                return
        journal = self._seen.journal
        # What DDP and FSDP2 write in the backward pass is their own, and the size of the model.
        only_modules = self._seen.in_backward and journal.has_wrapper
        for at, key in about.written:
            for tensor in tensors_in(args[at] if at < len(args) else kwargs.get(key)):
                if not only_modules or journal.belongs_to_a_module(tensor):
                    journal.note_write(tensor, about.changes_shape)

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        randomness, cpu = self._seen.randomness, self._seen.randomness.torch_cpu
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
        if (own := next(given, None)) is not None and own is not torch.default_generator:
            self._seen.journal.objects.note(objects.generator_slot(own))  # type: ignore[arg-type]
            return op(*args, **kwargs)
        first = next(tensors_in(args), None)
        device = kwargs.get("device") or ("cpu" if first is None else first.device)
        if torch.device(device).type != "cpu":
            result = op(*args, **kwargs)
            randomness.of_device(next(tensors_in(result)).device).note_draw()
            return result
        if (stand_in := randomness.stand_in) and (overload := _taking_a_generator(op)):
            return overload(*args, **kwargs | {"generator": stand_in})
        before = cpu.get_state()
        if self._last_random_state is not None and not cpu.same(before, self._last_random_state):
            # It moved between two of the closure's draws. Seeding does that too.
            cpu.is_shared |= not self._seen.in_backward and other_threads_clocks() != self._clocks
        self._clocks = other_threads_clocks()
        result = op(*args, **kwargs)
        after = cpu.note_draw(before)
        # Gradient checkpointing sets the state before it draws again, and resets it afterwards.
        self._last_random_state = None if self._seen.in_backward else after
        return result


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
    def __init__(self, observations: Observations, is_inside_op_watch: bool) -> None:
        super().__init__()
        self._seen, self._is_inside_op_watch = observations, is_inside_op_watch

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
        for leaf in extension.unknown_leaves(
            args, kwargs, journal.parameters.by_id, journal.leaves
        ):
            journal.note_leaf(leaf)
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
        if self._is_inside_op_watch:
            for leaf in leaves_behind(tensors_in(args[:1])):
                seen.journal.note_leaf(leaf)
        seen.in_backward = seen.ran_backward = True
        try:
            return function(*args, **kwargs)
        finally:
            seen.in_backward = False

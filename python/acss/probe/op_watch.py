"""Sees what an evaluation's ops write, and tells the journal first.

These watches see every op, in the backward pass and in TorchScript too, but cost a fifth of a small
model's time. Most code gets a `CallWatch` instead.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acss.probe import objects
from acss.probe.backward import is_called_by_user
from acss.probe.journal import Journal, tensors_in
from acss.probe.memory import storage_of
from acss.probe.randomness import Randomness, other_threads_clocks
from acss.probe.rounding import Rounding
from acss_kernels.native import extension
from acss_kernels.torch_private import TorchDispatchMode, backward_pass_id, written_arguments


class Observations:
    """Where the watches report to."""

    def __init__(self, journal: Journal, randomness: Randomness, rounding: Rounding) -> None:
        self.journal, self.randomness, self.rounding = journal, randomness, rounding
        self.ran_backward = self.ran_an_op = False
        self.backward_norms: list[Tensor] | None = None  # of its results, when they are wanted
        self.collectives: set[str] = set()  # the names of the ops that talked to other ranks
        self.enclosing_pass = -1  # a step can be taken inside a backward pass

    @property
    def in_backward(self) -> bool:
        return backward_pass_id() != self.enclosing_pass

    def note_leaves(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Not for a backward pass, where gradient checkpointing makes leaves of activations."""
        journal = self.journal
        for leaf in extension.unknown_leaves(
            args, kwargs, journal.parameters.by_id, journal.leaves
        ):
            journal.note_leaf(leaf)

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


class WriteWatch(TorchDispatchMode):
    """For scattered ops between compiled graphs, from which no more than this can be learned."""

    supports_higher_order_operators = True

    def __init__(self, observations: Observations) -> None:
        super().__init__()
        self._seen = observations

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or guards would notice the watch, and torch.cond would lose its branches' gradients."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seen, about, kwargs = self._seen, _describe(op), kwargs or {}
        if not (in_backward := seen.in_backward):
            seen.note_leaves(args, kwargs)
        if about.written:
            self._note_writes(op, about, args, kwargs, in_backward and not is_called_by_user())
        if about.is_random:
            self._note_own_generator(args, kwargs)
        result = op(*args, **kwargs)
        seen.note_results(tensors_in(result), args, kwargs)
        return result

    def note_data_assignment(self, tensor: Tensor) -> None:
        if not self._seen.in_backward or is_called_by_user():
            self._seen.journal.note_rebinding(tensor)

    def _note_writes(
        self, op: Any, about: _Op, args: Any, kwargs: dict[str, Any], only_modules: bool
    ) -> None:
        if "batch_norm" in about.name:
            flags = [args[at] for at, key, _ in written_arguments(op) if key == "training"]
            if flags == [False]:
                return
        journal = self._seen.journal
        for at, key in about.written:
            for tensor in tensors_in(args[at] if at < len(args) else kwargs.get(key)):
                if not only_modules or journal.belongs_to_a_module(tensor):
                    journal.note_write(tensor, about.changes_shape)

    def _note_own_generator(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Returns whether the op was given one."""
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
        if (own := next(given, None)) is None or own is torch.default_generator:
            return False
        self._seen.journal.objects.note(objects.generator_slot(own))  # type: ignore[arg-type]
        return True


class OpWatch(WriteWatch):
    """It also follows the draws from torch's global generators, collectives and rounding."""

    def __init__(self, observations: Observations) -> None:
        super().__init__(observations)
        self._last_random_state: Tensor | None = None
        self._clocks: object = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seen, about, kwargs = self._seen, _describe(op), kwargs or {}
        seen.ran_an_op, in_backward = True, seen.in_backward
        if about.written:
            # What DDP and FSDP2 write in the backward pass is their own, and the size of the model.
            is_wrappers = in_backward and seen.journal.has_wrapper and not is_called_by_user()
            self._note_writes(op, about, args, kwargs, only_modules=is_wrappers)
        if about.is_collective:
            seen.collectives.add(about.name)
        result = self._draw(op, args, kwargs) if about.is_random else op(*args, **kwargs)
        if results := list(tensors_in(result)):
            seen.note_results(results, args, kwargs)
            seen.rounding.note_op(about.name, results[0], in_backward)
            if (
                seen.backward_norms is not None
                and in_backward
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

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        randomness, cpu = self._seen.randomness, self._seen.randomness.torch_cpu
        if self._note_own_generator(args, kwargs):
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

"""`state_dict` and `load_state_dict`: torch.optim's format, plus an entry for a step-size rule.

The entry sits in the first group that has parameters, because distributed checkpoints keep nothing
but groups and per-parameter state, and a flattened one files each group under its parameters.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from acss.migrations import memory_from
from acss.state import State, StateStore
from acss.step_sizes.base import StepSize
from acss.stepper import Stepper
from acss_kernels.layout import Column
from acss_kernels.rules import UpdateRule
from acss_kernels.state import state_dtypes

Groups = list[dict[str, Any]]
KEY = "acss"
FORMAT_VERSION = 3


def _home(groups: Groups) -> dict[str, Any]:
    return next((group for group in groups if group["params"]), groups[0])


def mark_groups(groups: Groups, step_size: StepSize | None) -> None:
    """A flattened distributed checkpoint loads only the keys that the live group has."""
    if groups and step_size is not None:
        _home(groups).setdefault(KEY, None)
    for group in groups if step_size is None else ():
        group.pop(KEY, None)


def export(state_dict: dict[str, Any], groups: Groups, stepper: Stepper) -> None:
    engine = stepper.engine
    for group in state_dict["param_groups"]:
        group.pop(KEY, None)
    if stepper.rule is not None:
        # Distributed checkpoints take containers apart, and load only the parts that a new
        # optimizer has too. So these keys never change, and the memory is one string.
        _home(state_dict["param_groups"])[KEY] = {
            "version": FORMAT_VERSION,
            "step_size": type(stepper.rule).__name__,
            "counts": engine.stats.counts(),
            "memory": json.dumps(stepper.memory, default=lambda values: values.tolist()),
        }
    # As in torch.optim, momentum whose every step was skipped does not exist yet.
    if hidden_steps := engine.store.hidden_steps:
        for param, index, _ in _indices(groups, state_dict["param_groups"]):
            if param in hidden_steps and hidden_steps[param].item() == 0:
                state_dict["state"].pop(index, None)


def _indices(groups: Groups, saved_groups: Groups) -> list[tuple[torch.Tensor, Any, Any]]:
    """Each parameter, with its index and its group in the checkpoint."""
    return [
        (param, index, saved)
        for group, saved in zip(groups, saved_groups, strict=True)
        for param, index in zip(group["params"], saved["params"], strict=True)
    ]


class Loader:
    """Builds the new state on the side, so that a bad checkpoint changes nothing.

    torch.optim's loader still handles the groups and the hooks. It gets no state, which it would
    share with the source, cast to 16 bits, and take quadratic time over.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, rule: UpdateRule, check_group: Callable[[Any], None]
    ) -> None:
        self._optimizer, self._check_group = optimizer, check_group
        self._groups, self._defaults = optimizer.param_groups, optimizer.defaults
        self._store = StateStore(rule)
        self._state: State = defaultdict(dict)
        self._entry: dict[str, Any] | None = None
        self._accepted_keys: set[str] = set()  # of the last entry, which most others share

    def check_and_take(self, _: object, state_dict: dict[str, Any]) -> dict[str, Any]:
        if not {"state", "param_groups"} <= state_dict.keys():
            raise ValueError("state_dict must have the keys 'state' and 'param_groups'")
        saved_groups = [dict(group) for group in state_dict["param_groups"]]
        sizes = [[len(g["params"]) for g in gs] for gs in (saved_groups, self._groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"state_dict has parameter groups of sizes {sizes[0]}, not {sizes[1]}")
        entries = [group.pop(KEY, None) for group in saved_groups]
        self._entry = _checked_entry(next(filter(None, entries), None), saved_groups)
        for saved, live in zip(saved_groups, self._groups, strict=True):
            # Older checkpoints, and other classes' (Adam's for AdamW), lack some options.
            saved.update({key: live[key] for key in self._defaults if key not in saved})
            # The state is converted to what this optimizer was asked to keep.
            saved.pop("state_dtype", None)
            saved.update({key: live[key] for key in live.keys() & {"state_dtype"}})
            self._check_group(saved)

        saved_state, store = dict(state_dict["state"]), self._store
        for param, index, group in _indices(self._groups, saved_groups):
            # A flattened distributed checkpoint gives {} for a key that it lacks.
            found = (saved_state.pop(index, None) or {}).items()
            if entry := {key: v for key, v in found if not (isinstance(v, dict) and not v)}:
                self._check_keys(entry, index, param, group)
                store.check_shapes(entry, param, store.rule.keys)
                self._state[param] = entry
                store.conform(self._state, param, group, unfit=store.rule.keys)
        # What is left belongs to no parameter, and torch.optim keeps it as it is.
        return state_dict | {"state": deepcopy(saved_state), "param_groups": saved_groups}

    def _check_keys(self, entry: dict[str, Any], index: Any, param: Any, group: Any) -> None:
        rule = self._store.rule
        if entry.keys() == self._accepted_keys:
            return
        required = set() if entry.keys() <= {"low_bits", "low_byte", "step"} else {Column.STATE0}
        if rule.shows_step:
            # State that only an option needs, such as AMSGrad's, may be switched on later.
            plain = group | dict.fromkeys(group.keys() & {"amsgrad", "centered", "momentum"}, 0)
            required = state_dtypes(rule, plain, param).keys() - {Column.LOW_BITS, Column.SCALES}
        found = {column for column, key in rule.coded_keys.items() if key in entry}
        if missing := [k for c, k in rule.keys.items() if c in required - found and k not in entry]:
            raise ValueError(
                f"state_dict's state for parameter {index} lacks {missing}: "
                "is it another optimizer's?"
            )
        self._accepted_keys = set(entry)

    def install(self, stepper: Stepper) -> None:
        """Call after torch.optim's loader."""
        groups, entry = self._optimizer.param_groups, self._entry
        self._optimizer.state.update(self._state)
        stepper.switch_to(stepper.rule, groups)
        stepper.engine.store = self._store
        stepper.engine.stats.restart(*entry["counts"] if entry else ())
        if entry and entry["step_size"] == type(stepper.rule).__name__:
            stepper.memory = entry["memory"]
        mark_groups(groups, stepper.rule)


def _checked_entry(entry: Any, groups: Groups) -> dict[str, Any] | None:
    if entry is None:
        return None
    version = entry.get("version") if isinstance(entry, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"state_dict has format version {version}, but this acss reads up to "
            f"{FORMAT_VERSION}: upgrade acss"
        )
    try:
        memory = memory_from(entry, groups)
        capped, skipped, *probes = map(int, entry["counts"])  # counted from version 3 on
        counts = capped, skipped, sum(probes)
        return {"step_size": entry["step_size"], "counts": counts, "memory": memory}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"state_dict's {KEY!r} entry is damaged: {error!r}") from error

"""`state_dict` and `load_state_dict`: torch.optim's format, plus one entry in the first group.

The entry sits in a group because distributed checkpoints keep nothing but groups and
per-parameter state.
"""

from collections import defaultdict
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch

from acss.state import State, StateStore
from acss_kernels.table import LOW_BITS, STATE0

if TYPE_CHECKING:
    from acss.optimizer import FusedOptimizer

KEY = "acss"
FORMAT_VERSION = 1


def mark_groups(optimizer: "FusedOptimizer") -> None:
    """A flattened distributed checkpoint loads only the keys that the live group has."""
    if optimizer.step_size is not None and optimizer.step_size.remembers:
        optimizer.param_groups[0].setdefault(KEY, None)


def export(optimizer: "FusedOptimizer", state_dict: dict[str, Any]) -> None:
    memory = optimizer._memory.items()
    state_dict["param_groups"][0][KEY] = {
        "version": FORMAT_VERSION,
        "step_size": type(optimizer.step_size).__name__,
        "counts": optimizer._stats.counts(),
        # Pairs in a tuple: distributed checkpoints load only the dict keys that exist already.
        "memory": tuple((k, v.tolist() if torch.is_tensor(v) else deepcopy(v)) for k, v in memory),
    }
    # As in torch.optim, momentum whose every step was skipped does not exist yet.
    if hidden_steps := optimizer._store.hidden_steps:
        for param, index in _indices(optimizer.param_groups, state_dict["param_groups"]):
            if param in hidden_steps and hidden_steps[param].item() == 0:
                state_dict["state"].pop(index, None)


def _indices(groups: list[Any], saved_groups: list[Any]) -> list[tuple[torch.Tensor, Any]]:
    pairs = zip(groups, saved_groups, strict=True)
    return [pair for g, saved in pairs for pair in zip(g["params"], saved["params"], strict=True)]


class Loader:
    """Builds the new state on the side, so that a bad checkpoint changes nothing.

    torch.optim's loader still handles the groups and the hooks. It gets no state, which it would
    share with the source, cast to 16 bits, and take quadratic time over.
    """

    def __init__(self, optimizer: "FusedOptimizer") -> None:
        self._optimizer = optimizer
        self._store = StateStore(optimizer.update_rule)
        self._state: State = defaultdict(dict)
        self._entry: dict[str, Any] | None = None

    def check_and_take(self, _: object, state_dict: dict[str, Any]) -> dict[str, Any]:
        optimizer = self._optimizer
        if not {"state", "param_groups"} <= state_dict.keys():
            raise ValueError("state_dict must have the keys 'state' and 'param_groups'")
        saved_groups = [dict(group) for group in state_dict["param_groups"]]
        sizes = [[len(g["params"]) for g in gs] for gs in (saved_groups, optimizer.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"state_dict has parameter groups of sizes {sizes[0]}, not {sizes[1]}")
        self._entry = _checked_entry(saved_groups[0].pop(KEY, None))
        for saved, live in zip(saved_groups, optimizer.param_groups, strict=True):
            # Older checkpoints, and other classes' (Adam's for AdamW), lack some options.
            saved.update({key: live[key] for key in optimizer.defaults if key not in saved})
            optimizer._check_group(saved)

        saved_state = dict(state_dict["state"])
        for param, index in _indices(optimizer.param_groups, saved_groups):
            if entry := saved_state.pop(index, None):
                self._state[param] = self._checked_state(entry, index)
        groups = zip(saved_groups, optimizer.param_groups, strict=True)
        wanted = self._store.everything([saved | {"params": g["params"]} for saved, g in groups])
        self._store.conform(self._state, [w for w in wanted if w[0] in self._state], copy_all=True)
        # What is left belongs to no parameter, and torch.optim keeps it as it is.
        return state_dict | {"state": deepcopy(saved_state), "param_groups": saved_groups}

    def _checked_state(self, entry: dict[str, Any], index: Any) -> dict[str, Any]:
        rule = self._store.rule
        required = [key for key, switch in rule.slots.items() if switch is None]
        required += [key for key in (rule.counts_steps and "step", rule.carry) if key]
        if not required and entry.keys() != {rule.keys[LOW_BITS]}:
            required = [rule.keys[STATE0]]
        if missing := [key for key in required if key not in entry]:
            raise ValueError(
                f"state_dict's state for parameter {index} lacks {missing}: "
                "is it another optimizer's?"
            )
        return dict(entry)

    def install(self, _: object) -> None:
        optimizer, entry = self._optimizer, self._entry
        optimizer.state.update(self._state)
        optimizer._store, optimizer._measurement = self._store, None
        optimizer._stats.restart(entry["counts"] if entry else (0, 0))
        optimizer._memory = {}
        if entry and entry["step_size"] == type(optimizer.step_size).__name__:
            optimizer._memory = deepcopy(dict(entry["memory"]))
        elif optimizer.step_size is not None:
            for group in optimizer.param_groups:
                optimizer.step_size.add_group(optimizer._memory, group)
        mark_groups(optimizer)


def _checked_entry(entry: Any) -> dict[str, Any] | None:
    if entry is None:
        return None
    version = entry.get("version") if isinstance(entry, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"state_dict has format version {version}, but this acss reads up to "
            f"{FORMAT_VERSION}: upgrade acss"
        )
    try:
        capped, skipped = map(int, entry["counts"])
        checked = {"counts": (capped, skipped), "memory": dict(entry["memory"])}
        return checked | {"step_size": entry["step_size"], "version": int(entry["version"])}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"state_dict's {KEY!r} entry is damaged: {error!r}") from error

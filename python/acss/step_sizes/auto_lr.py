"""AutoLR. docs/choosing-a-rule.md explains the rule; benchmarks/convergence chose its constants."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from acss.step import Step
from acss.step_sizes.base import FindsItsOwnRate, Memory, require_count

_FIRST_RATE = 1e-6  # starting high does lasting damage
_MAX_FACTOR = 3.0  # of one probe's correction
_MAX_CLIMBS = 24
_SETTLING_PROBES = 4  # on consecutive steps and at full weight, once the climb has ended
_ANCHOR_PROBES = 40  # the rate after these is the anchor that later rates stay near
_FLAT_AIM, _HIGHEST_AIM = 0.2, 0.8  # for ‖g − g′‖/‖g‖
_MOST_REMOVED = 0.5  # the share of g that one step may take away
_SPIKE = 10.0  # times the usual ‖g‖: longer gradients are clipped
_FIRST_NORM = 100.0  # stands for the usual ‖g‖ until there is one


class _Reading(NamedTuple):
    rate: float  # of the probe
    sums: Tensor
    loss: float | None


@dataclass(frozen=True)
class AutoLR(FindsItsOwnRate):
    """Finds the learning rate, by probing along the step that the update rule is about to take.

    It steers to the rate at which that step changes the gradient by a set share of its norm.

    Args:
        probe_every: steps per probe, after the first few dozen steps.
    """

    probe_every: int = 10
    probes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_count("probe_every", self.probe_every)

    def is_due(self, memory: Memory, tensor_count: int) -> bool:
        if memory.get("probes", 0) < _SETTLING_PROBES:
            return True
        # On round step numbers: which batches are probed must not hinge on the climb's length.
        last = memory["last_probe"]
        interval = min(self.probe_every, 3 if last < 20 else 5 if last < 40 else self.probe_every)
        return memory["steps"] // interval > last // interval

    def measure(self, step: Step) -> _Reading | None:
        memory = step.memory
        norm = math.sqrt(step.sums()[0, 0])
        if not 0 < norm < math.inf:
            return None
        # One overflow may be a loss scale's. More in a row mean that the probe is too long.
        failures = memory.get("failures", 0)
        rate = memory.get("rate", _FIRST_RATE) / _MAX_FACTOR ** min(max(failures - 1, 0), 100)
        longest = min(_SPIKE * memory.get("norm", _FIRST_NORM), memory.get("clipped_to", norm))
        lrs = [rate * peak for peak in self.rates(step)[0]]
        step.probe(lrs, grad_scale=min(1, longest / norm), along_update=True)
        sums = step.sums()
        # Noted here because a GradScaler calls no step() after an overflow.
        memory["failures"] = 0 if math.isfinite(sums[0, 1]) else failures + 1
        return _Reading(rate, sums, step.loss_if_shared())

    def update(self, step: Step, reading: _Reading | None) -> None:
        memory, sums, schedule = step.memory, None, self.rates(step)[1]
        changes: Memory = {"steps": memory.get("steps", 0) + 1}
        if reading is not None:
            sums = reading.sums
            a, b, c = sums[0].tolist()
            if not step.has_probed:  # the gradient may have been clipped since
                sums = sums * (step.sums()[0, 0] / a)
            if math.isfinite(b):
                changes = memory | changes | {"last_probe": memory.get("steps", 0)}
                sign = -1 if step.groups[0]["maximize"] else 1
                rise = _rise(changes, a, None if reading.loss is None else sign * reading.loss)
                _steer(changes, reading.rate, (a, b, c), rise, max(schedule))
                _track_norm(changes, math.sqrt(a), math.sqrt(sums[0, 0]))
        rate: Any = changes.get("rate", memory.get("rate", _FIRST_RATE))
        max_norm = _SPIKE * memory.get("norm", _FIRST_NORM) + 1e-6  # which clipping adds to ‖g‖
        lrs = [rate * lr for lr in schedule]
        step.update(sums, lrs, max_norm=max_norm, measured=sums)
        if step.is_measured and step.was_taken():
            memory.update(changes)


def _smoothed(memory: Memory, key: str, value: float) -> float:
    """A moving average over the probes since the climb."""
    before = memory.get(key, value) if memory.get("probes") else value
    memory[key] = before + 0.3 * (value - before)
    return memory[key]


def _rise(memory: Memory, a: float, loss: float | None) -> float:
    """From 1 to 5: how far ‖g‖ has grown since the loss was at its best.

    When momentum amplifies noise, g and g − g′ grow together, so their ratio shows nothing.
    """
    log_norm = _smoothed(memory, "log_norm", math.log(a) / 2)
    if not memory.get("probes"):
        memory.update(best_loss=math.inf, calm_log_norm=log_norm)
    if loss is not None and _smoothed(memory, "loss", loss) <= memory["best_loss"]:
        memory.update(best_loss=memory["loss"], calm_log_norm=log_norm)
    memory["calm_log_norm"] = min(memory["calm_log_norm"], log_norm)
    # Without a loss, growth that comes with progress cannot be told apart, so more is allowed.
    growth = math.exp(log_norm - memory["calm_log_norm"]) / (3 if loss is None else 1.25)
    return min(max(growth, 1) ** 2, 5)


def _steer(
    memory: Memory, rate: float, sums: tuple[float, float, float], rise: float, schedule: float
) -> None:
    a, b, c = sums
    probes, climbs = memory.get("probes", 0), memory.get("climbs", 0)
    if schedule > memory.get("highest_schedule", 0):  # a warm-up, however long, puts off the anchor
        memory["highest_schedule"], probes = schedule, min(probes, _ANCHOR_PROBES - 10)
    # A change that does not oppose g, as on a plateau, says little about how far is too far.
    alignment = _smoothed(memory, "alignment", c / math.sqrt(a) / math.sqrt(b) if b else 0)
    aim = _FLAT_AIM
    if alignment > 0:
        aim = min(aim + 2 * alignment, _HIGHEST_AIM, _MOST_REMOVED / alignment)
    aim *= math.sqrt(min(1, _ANCHOR_PROBES / (probes + 1))) / rise  # long runs want lower rates
    shortfall = aim * math.sqrt(a / b) if b else math.inf
    if not probes and shortfall > _MAX_FACTOR and climbs < _MAX_CLIMBS:
        memory.update(rate=rate * _MAX_FACTOR, climbs=climbs + 1)
        return
    factor = min(shortfall, _MAX_FACTOR)
    if probes >= _SETTLING_PROBES:
        # One batch's sharp direction counts for less, unless ‖g‖ confirms it.
        weight = max(0.2, 5 / (probes + 6)) * (1 if shortfall > 1 else 0.6 * rise**2)
        factor = min(max(shortfall ** min(weight, 1), 1 / _MAX_FACTOR), _MAX_FACTOR)
    anchor = memory["anchor"] if probes >= _ANCHOR_PROBES else rate * factor
    # Curvature sharpens as the rate falls, so only signs of harm may take the rate far down.
    lowest = min(rate, anchor / (1000 if b > 4 * a else 50 if rise > 1 else 5))
    memory.update(
        rate=min(max(rate * factor, lowest), 2 * anchor), anchor=anchor, probes=probes + 1
    )


def _track_norm(memory: Memory, measured: float, applied: float) -> None:
    """Notes the usual ‖g‖, and any clipping by the caller, which the next probe must mirror."""
    if not applied:
        return
    usual = memory.get("norm", min(applied, _FIRST_NORM))
    memory["norm"] = min(max(applied, usual / 2), _SPIKE * usual)
    if applied < 0.999 * measured:
        memory["clipped_to"] = applied
    elif applied > 1.001 * memory.get("clipped_to", math.inf):
        memory["clipped_to"] = math.inf

"""AutoLR. docs/auto-lr.md explains the rule, and benchmarks/convergence chose its constants.

A `pace` is how far a steady gradient moves a weight in one step. For Adam it equals lr.
"""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from acss.step import Step
from acss.step_sizes import distance
from acss.step_sizes.base import Memory, StepSize, require_count, require_positive
from acss.step_sizes.scalars import Scalar, as_tensor, larger, scalar, smaller, where
from acss.step_sizes.survey import Finding, Survey, examine, summarize

_REACH = 3.3  # as a random walk, a whole run would move the weights by this many times their size
_SHORTEST_RUN = 64  # steps at the peak rate that even the shortest run counts as
_STURDY_ELEMENTS = 50_000  # a trained model of k times as many gets 1/k of the ceiling,
_MOST_DELICATE = 100  # down to a hundredth, except under SGD
_BRAKE = 3.0  # the pace is at most this many times the distance estimate,
_FLOOR = 1 / 8  # unless that is below this share of a fresh model's ceiling
# SGD's whole step follows the steepest directions. So it stays further below the ceiling, and the
# distance estimate, which those directions dominate, brakes it less.
_SGD_PACE, _SGD_FLOOR = 0.6, 1 / 2
_WARM_UP_SHARE, _WARM_UP_STEPS = 0.05, 25  # of a run of known length, and of any other
_NORM_STEPS, _SPIKE = 100, 10.0  # g is clipped to 10 times its RMS norm over the last 100 steps,
_LONGEST_FIRST = 100.0  # and to this on the first


@dataclass(frozen=True, kw_only=True)
class AutoLR(StepSize):
    """Finds the learning rate from the size of the weights and the distance that they travel.

    Args:
        steps: the length of the run. Without it the rate starts higher, and falls as 1/√steps.
        max_lr: no group's rate exceeds it.
        weights: "fresh" or "trained", in place of AutoLR's own judgement of them.
    """

    steps: int | None = None
    max_lr: float = math.inf
    weights: Literal["fresh", "trained"] | None = None
    _is_told_length: bool = field(default=False, init=False, repr=False, compare=False)
    clears_gradients: ClassVar[bool] = True
    logged: ClassVar[tuple[str, ...]] = ("ceiling",)
    finds_its_own_rate: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.steps is not None:
            require_count("steps", self.steps)
        require_positive("max_lr", self.max_lr, may_be_infinite=True)
        if self.weights not in (None, "fresh", "trained"):
            raise ValueError(f"weights must be 'fresh', 'trained' or None, not {self.weights!r}")

    def for_run_of(self, steps: int) -> "AutoLR":
        is_users_own = self.steps is not None and not self._is_told_length
        if is_users_own or steps == self.steps:
            return self
        rule = replace(self, steps=steps)
        object.__setattr__(rule, "_is_told_length", True)
        return rule

    def update(self, step: Step, reading: None) -> None:
        memory, sums = dict(step.memory), step.sums()
        norm, (peaks, lrs) = scalar(sums[0, 0]) ** 0.5, _follow_schedule(memory, step)
        # A GPU skips a non-finite step by itself. There the counts of steps advance regardless.
        is_skipped = isinstance(norm, float) and not math.isfinite(norm)
        if is_skipped or not any(lrs) or not _survey_new_weights(memory, step, peaks):
            step.update(sums, [0.0] * len(lrs))
            return
        survey, shape = Survey(*memory["survey"]), max(map(_ratio, lrs, peaks))
        clipping = _track_norm(memory, norm)
        memory["elapsed"] = memory.get("elapsed", 0) + shape**2
        ceiling, pace = self._pace(memory, survey, step.update_rule.is_adaptive)
        lr_per_pace = _lr_per_pace(memory, step, survey, peaks)
        warmth = self._warm_up(memory, peak=max(memory["peak_lrs"]))
        rate = warmth * pace * lr_per_pace + (1 - warmth) * memory.get("carried_rate", 0.0)

        weight, usual_norm = warmth * shape * pace**2, larger(memory["norm"], 1e-300)
        distance.advance(memory, step, weight, gradient_scale=clipping / usual_norm)
        step.update(
            sums,
            lrs,
            lr_scale=as_tensor(smaller(rate, self.max_lr), step.device),
            grad_scale=as_tensor(clipping, step.device),
        )
        memory["ceiling"] = smaller(ceiling * lr_per_pace, self.max_lr) * lrs[0]
        step.memory.update(memory, steps=memory["steps"] + 1)

    def _pace(self, memory: Memory, survey: Survey, is_adaptive: bool) -> tuple[Scalar, Scalar]:
        """The ceiling, and the pace after the brake."""
        # A run that decays linearly to zero counts as a third as many steps at its peak.
        length = max(memory["elapsed"], (self.steps or 0) / 3, _SHORTEST_RUN)
        reach, size = _REACH / math.sqrt(length), survey.size * survey.nonzero_share**2
        if self._takes_as_trained(survey):
            delicacy = max(survey.elements / _STURDY_ELEMENTS, 1)
            size /= min(delicacy, _MOST_DELICATE) if is_adaptive else delicacy
        else:  # weights that start far too small, or at zero, show their size by travelling
            size = larger(size, 2 * memory["distance"])
        ceiling = reach * size
        floor = reach * survey.size * (_FLOOR if is_adaptive else _SGD_FLOOR)
        return ceiling, smaller(ceiling, larger(floor, _BRAKE * memory["distance"]))

    def _takes_as_trained(self, survey: Survey) -> bool:
        return self.weights == "trained" if self.weights else survey.trained_share > 0.5

    def _warm_up(self, memory: Memory, peak: float) -> float:
        """From near 0 to 1. A schedule's peak is unknown while it still rises, so this stands in
        for the schedule's own warm-up, and does not end before that has."""
        rise = 1 / max(_WARM_UP_SHARE * self.steps if self.steps else _WARM_UP_STEPS, 1)
        warmth, is_rising = memory.get("warmth", 0.0), peak > memory.get("peak", peak)
        if not memory.get("keeps_carried_rate"):
            warmth = min(warmth + rise * (1 - warmth if is_rising else 1), 1.0)
        if "carried_rate" in memory and "warmth" not in memory:
            warmth = 0.0
        memory.update(warmth=warmth, peak=peak)
        return warmth

    def figures(self, memory: Memory) -> dict[str, Scalar]:
        if "ceiling" not in memory:
            return {}
        is_trained = self._takes_as_trained(Survey(*memory["survey"]))
        return {"ceiling": memory["ceiling"], "trained": float(is_trained)}

    def explain(self, memory: Memory, lr: float) -> str:
        if "ceiling" not in memory:
            return "It has not taken a step yet."
        if memory.get("keeps_carried_rate"):
            return "It keeps the rate of a checkpoint from an earlier version."
        survey, ceiling = Survey(*memory["survey"]), float(memory["ceiling"])
        if memory["warmth"] < 0.99:
            limit = f"It is {memory['warmth']:.0%} through its warm-up."
        elif lr < 0.98 * ceiling:
            limit = "The distance travelled holds it below the ceiling."
        else:
            limit = ""
        kind = "trained" if self._takes_as_trained(survey) else "fresh"
        cause = "as asked" if self.weights else f"since {survey.trained_share:.0%} look trained"
        return (
            f"Its ceiling is {ceiling:.3g}, from weights of RMS {survey.size:.3g}, a distance of "
            f"{float(memory['distance']):.3g} and a run of {self.steps or 'unknown'} steps. "
            f"It takes the {survey.elements:,} weights as {kind}, {cause}. {limit}"
        ).strip()


def _ratio(lr: float, peak: float) -> float:
    return lr / peak if peak else 0.0


def _follow_schedule(memory: Memory, step: Step) -> tuple[list[float], list[float]]:
    """Each group's lr at its peak so far and now, in units of the highest peak.

    Only an lr that a step has run at counts. The one that a scheduler starts from may be of any
    size: a Noam schedule multiplies lr = 1 by a thousandth.
    """
    lrs, seen = [float(lr) for lr in step.lrs], memory.get("peak_lrs", [])
    if not all(0 <= lr < math.inf for lr in lrs):
        raise ValueError(f"lr must be finite and not negative, not {lrs}")
    peaks = memory["peak_lrs"] = list(map(max, lrs, [*seen, *lrs[len(seen) :]]))
    top = max(peaks) or 1.0
    return [peak / top for peak in peaks], [lr / top for lr in lrs]


def _survey_new_weights(memory: Memory, step: Step, peaks: list[float]) -> bool:
    """Examines each tensor when it first moves, and starts over when many have joined, as when a
    backbone is unfrozen. Returns whether there is anything to train."""
    situation = [step.gradient_count, step.tensor_count, sum(map(bool, peaks))]
    if situation == memory.get("situation") and not distance.is_sample_due(memory):
        return True
    known, findings = dict(memory.get("findings", ())), {}
    for row, (param, grad, group) in enumerate(step.rows()):
        if row in known and Finding(*known[row]).elements == param.numel():
            findings[row] = known.pop(row)
        elif grad is not None and peaks[group] and param.numel():
            findings[row] = examine(param)
    if not findings:
        return False
    memory.update(situation=situation, findings=list(findings.items()))
    elements = {row: finding[0] for row, finding in findings.items()}
    if known or "survey" not in memory or sum(elements.values()) > 1.25 * memory["survey"][0]:
        in_groups = [0] * len(peaks)
        for row, (*_, group) in enumerate(step.rows()):
            in_groups[group] += elements.get(row, 0)
        survey = summarize([Finding(*each) for each in findings.values()])
        memory.update(survey=survey, rows=list(findings), in_groups=in_groups)
        memory.update(steps=memory.get("steps", 0), norm=0.0, norm_count=0)
        memory.pop("warmth", None)
        distance.restart(memory)
    return True


def _track_norm(memory: Memory, norm: Scalar) -> Scalar:
    """Keeps the usual ‖g‖. Returns the factor that clips a spike."""
    usual, memory["norm_count"] = memory["norm"], memory["norm_count"] + 1
    clipped = smaller(norm, where(usual > 0, _SPIKE * usual, _LONGEST_FIRST))
    share = where(usual > 0, 0 * usual + 1 / min(memory["norm_count"], _NORM_STEPS), 1.0)
    is_usable = (norm > 0) & (norm < math.inf)
    mean_square = (1 - share) * usual * usual + share * clipped * clipped
    memory["norm"] = where(is_usable, mean_square**0.5, usual)
    return where(is_usable, clipped / larger(norm, 1e-300), 1.0)


def _lr_per_pace(memory: Memory, step: Step, survey: Survey, peaks: list[float]) -> Scalar:
    """For the group with the highest peak, such that the average element moves at the pace."""
    groups = [
        each for each in zip(memory["in_groups"], peaks, step.groups, strict=False) if each[0]
    ]
    log_average = sum(count * math.log(peak or 1) for count, peak, _ in groups) / survey.elements
    rule, (*_, largest) = step.update_rule, max(groups, key=lambda each: each[0])
    gradient = memory["norm"] / math.sqrt(survey.elements)
    if not largest.get("decoupled_weight_decay"):
        gradient = gradient + float(largest["weight_decay"]) * survey.size
    speed = rule.speed(largest, larger(gradient, 1e-30), memory["steps"] + 1)
    return (1.0 if rule.is_adaptive else _SGD_PACE) / speed / math.exp(log_average)

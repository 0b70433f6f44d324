"""Turns a step-size rule's memory from an earlier checkpoint format into today's."""

import json
from copy import deepcopy
from typing import Any

from acss.step import Memory


def memory_from(entry: dict[str, Any], groups: list[dict[str, Any]]) -> Memory:
    version, saved = int(entry["version"]), entry["memory"]
    # Version 1 has the memory as pairs, and later ones as JSON.
    memory = deepcopy(dict(saved)) if version == 1 else dict(json.loads(saved))
    if version >= 3 or entry["step_size"] != "AutoLR":
        return memory
    if "rate" not in memory:
        return {}
    # AutoLR then steered its rate by probes, and took a schedule's peak from the scheduler. A rate
    # that had settled stays. From one that was still climbing, the run warms up to today's rule.
    peaks = [
        float(group.get("max_lr", max(seen, group.get("initial_lr", 0))))
        for seen, group in zip(memory["peak_lrs"], groups, strict=False)
    ]
    has_settled = bool(memory.get("probes"))
    return {"peak_lrs": peaks, "carried_rate": memory["rate"], "keeps_carried_rate": has_settled}

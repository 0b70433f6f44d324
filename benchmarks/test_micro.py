"""Microbenchmarks: `pytest benchmarks/test_micro.py`."""

from typing import Any

import pytest

from benchmarks.speed.cases import Case


@pytest.mark.parametrize("shapes", ["mlp", "lora", "resnet50", "tiny-5000"])
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
@pytest.mark.parametrize("interface", ["op", "closure", "measure", "foreach + fused"])
def test_step(benchmark: Any, shapes: str, optimizer: str, interface: str) -> None:
    benchmark.group = f"{shapes} {optimizer}"
    case = Case(shapes, optimizer, interface=interface)
    benchmark.extra_info["floor_bytes"] = case.floor_bytes
    benchmark(case.peer("fused") if interface == "foreach + fused" else case.ours())

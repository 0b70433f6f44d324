"""Checks this installation: which backends run on each device, and whether they are right."""

import argparse
import json
import platform
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from statistics import median
from typing import Any

import torch

import acss
from acss_kernels import backends, self_check
from acss_kernels.native import extension

_CHECKED_DTYPES = (torch.float32, torch.bfloat16)
_TIMED_SHAPES = [(512, 512), (512,)] * 16
_ROUNDS = 7


def _versions() -> dict[str, Any]:
    triton = next(iter(metadata.distributions(name="triton")), None)
    return {
        "acss": acss.__version__,
        "torch": torch.__version__,
        "triton": triton and triton.version,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch's CUDA or ROCm": torch.version.cuda or torch.version.hip,
        "built with CUDA": extension.WITH_CUDA,
        "CPU kernels": f"{extension.current_isa()}, {torch.get_num_threads()} threads",
    }


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    return [torch.device("cpu"), *(torch.device(str(accelerator), index) for index in range(count))]


def _speed_up(name: str, device: torch.device) -> float:
    """Of a plain AdamW step on 4M weights, over PyTorch's fused one. The two take turns."""
    params = [torch.ones(shape, device=device) for shape in _TIMED_SHAPES]
    for param in params:
        param.grad = torch.ones_like(param)
    ours = acss.AdamW(params, step_size=None, backend=name)
    stock = torch.optim.AdamW(params, fused=device.type in ("cpu", "cuda", "mps"))

    def seconds(optimizer: torch.optim.Optimizer) -> float:
        start = time.perf_counter()
        for _ in range(3):
            optimizer.step()
        params[-1].sum().item()  # waits for the device
        return time.perf_counter() - start

    return median(seconds(stock) / seconds(ours) for _ in range(_ROUNDS))


def _check(name: str, device: torch.device) -> dict[str, Any]:
    if obstacle := backends.obstacle(name, device):
        return {"status": "unavailable", "reason": obstacle}
    try:
        backend = backends.load(name)
    except ImportError as error:
        return {"status": "unavailable", "reason": f"it could not be imported ({error})"}
    for dtype in _CHECKED_DTYPES:
        if mismatch := self_check.mismatch(backend, device, dtype):
            return {"status": "wrong", "reason": f"in {dtype}, {mismatch}"}
        if mismatch := self_check.mismatch(backend, device, dtype, self_check.steps_in_8_bits):
            return {"status": "wrong", "reason": f"in {dtype} with 8-bit state, {mismatch}"}
    return {"status": "ok", "speed_up": _speed_up(name, device)}


def report() -> dict[str, Any]:
    devices = []
    for device in _devices():
        checks = {name: _check(name, device) for name in backends.candidates(device)}
        devices.append(
            {
                "device": str(device),
                "name": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
                "default": next((n for n, c in checks.items() if c["status"] == "ok"), None),
                "backends": checks,
            }
        )
    return {"versions": _versions(), "devices": devices}


def _as_text(found: dict[str, Any]) -> str:
    lines = [f"{name}: {value}" for name, value in found["versions"].items()]
    for device in found["devices"]:
        lines += ["", " ".join(filter(None, [device["device"], device["name"]]))]
        for name, check in device["backends"].items():
            label = f"{name} (default)" if name == device["default"] else name
            if check["status"] == "ok":
                speed = f"{check['speed_up']:.2f} times as fast as PyTorch's fused AdamW"
                lines.append(f"  {label}: matches the reference; {speed}")
            else:
                lines.append(f"  {label}: {check['status']}: {check['reason']}")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m acss", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print it as JSON, for a bug report")
    as_json, found = parser.parse_args(arguments).json, report()
    print(json.dumps(found, indent=1) if as_json else _as_text(found))
    checks = (check for device in found["devices"] for check in device["backends"].values())
    return int(any(check["status"] == "wrong" for check in checks))


if __name__ == "__main__":
    sys.exit(main())

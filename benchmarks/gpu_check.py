"""Builds, tests and benchmarks on a GPU, offline and within 8 minutes, and writes report.json.

It uses the torch, Triton, pybind11, CMake, ninja and pytest that are already installed.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).parent.parent
# Every file with a test that takes a backend.
KERNEL_TESTS = sorted(
    path.relative_to(ROOT)
    for path in ROOT.glob("tests/test_*.py")
    if re.search(r"def test_\w+\([^)]*\b(target|backend|descend)\b", path.read_text("utf-8"))
)


class Stage(NamedTuple):
    name: str
    command: Sequence[Any]
    seconds: float
    variables: dict[str, str] = {}  # noqa: RUF012


def plan(out: Path, rehearses: bool) -> list[list[Stage]]:
    """Phases, in order. The stages of one phase run side by side."""
    python = [sys.executable, "-m"]
    pip = [*python, "pip", "install", "--no-build-isolation", "--no-deps", "--no-index"]
    # Offline, there is only the machine's own Python. The tests show whether that is new enough.
    build = [*pip, "--ignore-requires-python", "--upgrade", "--target", out / "site", ROOT]
    pytest = [*python, "pytest", "-q", "-p", "no:cacheprovider"]
    small = [*pytest, "tests/test_gpu.py", "-k", "sanitizer"]
    tests = [*pytest, *KERNEL_TESTS]
    frameworks = [name for name in ("lightning", "transformers") if find_spec(name)]
    training = [
        *pytest,
        "-m",
        "gpu",
        *(f"tests/test_{n}.py" for n in ["gpu_training", "hidden_writes", *frameworks]),
    ]
    huge = [*pytest, "tests/test_faults.py", "-m", "huge", "-k", "cuda or triton"]
    speed = [*python, "benchmarks.speed", "--json", out / "speed.json", "--seconds", "0.5"]
    if rehearses:
        tests += ["-k", "test_alignment and cpu"]
        speed += ["--backends", "cpu", "reference", "--shapes", "mlp", "--compile"]
    else:
        tests += [
            "-n",
            min(8, os.cpu_count() or 1),
            "-k",
            "(cuda or triton) and not machine_code and not compiles_for",
        ]
        training += ["-n", min(4, os.cpu_count() or 1)]
        speed += ["--device", "cuda", "--backends", "cuda", "triton", "--compile", "resnet18"]
        speed += ["--shapes", "gpt2", "resnet50", "mobilenet", "mlp", "resnet18"]
    checks = [
        Stage("tests", tests, 150),
        Stage("training", training, 150),
        Stage("huge", huge, 150),
    ]
    checks.append(Stage("installation", [*python, "acss"], 150))
    for tool in ("memcheck", "racecheck", "synccheck"):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        # Without the caching allocator, each tensor's bounds are the allocation's.
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        checks.append(Stage(tool, small if rehearses else sanitizer + small, 150, variables))
    # A rehearsal's timings mean nothing, so it skips the optimization that most of a build goes to.
    unoptimized = {"ACSS_CUDA": "OFF", "CMAKE_BUILD_TYPE": "None"}
    settings = unoptimized if rehearses else {"ACSS_CUDA": "ON", "CUDAARCHS": "native"}
    return [[Stage("build", build, 140, settings)], checks, [Stage("speed", speed, 180)]]


def run(stage: Stage, out: Path) -> dict[str, Any]:
    path = os.pathsep.join(filter(None, [str(out / "site"), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path} | stage.variables
    log, start = out / f"{stage.name}.log", time.monotonic()
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                list(map(str, stage.command)),
                cwd=ROOT,
                env=variables,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            code = process.wait(stage.seconds)
            failure = f"exit status {code}" if code else None
        except FileNotFoundError as error:
            failure = str(error)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
            process.wait()
            failure = f"stopped after {stage.seconds} s"
    seconds = round(time.monotonic() - start, 1)
    output = log.read_text(errors="replace")[-4000:]
    return {"name": stage.name, "failure": failure, "seconds": seconds, "output": output}


def run_all(phases: list[list[Stage]], out: Path) -> list[dict[str, Any]]:
    """A failure stops nothing, so that one run reports them all."""
    results: list[dict[str, Any]] = []
    for phase in phases:
        with ThreadPoolExecutor(len(phase)) as pool:
            results += pool.map(lambda stage: run(stage, out), phase)
    return results


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu"))
    parser.add_argument("--rehearse", action="store_true", help="a short run on the CPU instead")
    args = parser.parse_args(arguments)
    out, has_gpu = args.out.resolve(), torch.cuda.is_available()
    out.mkdir(parents=True, exist_ok=True)
    (speed := out / "speed.json").unlink(missing_ok=True)
    if has_gpu or args.rehearse:
        stages = run_all(plan(out, args.rehearse), out)
    else:
        stages = [{"name": "find a GPU", "failure": "torch sees no CUDA device", "output": ""}]
    report = {
        "device": torch.cuda.get_device_name() if has_gpu and not args.rehearse else None,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "stages": stages,
        "speed": json.loads(speed.read_text()) if speed.exists() else None,
    }
    (out / "report.json").write_text(json.dumps(report, indent=1))
    for stage in stages:
        print(f"== {stage['name']}: {stage['failure'] or 'passed'}")
        if stage["failure"] or stage["name"] == "speed":
            print(stage["output"])
    return int(any(stage["failure"] for stage in stages))


if __name__ == "__main__":
    sys.exit(main())

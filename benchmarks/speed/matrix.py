"""Times a random sample of rule × step size × dtype × interface × shapes, and ranks the worst."""

import argparse
import json
import random
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.optimizers import OPTIMIZERS
from benchmarks.results import markdown_table
from benchmarks.speed import peers
from benchmarks.speed.cases import STEP_SIZES, Case
from benchmarks.speed.shapes import NAMES
from benchmarks.speed.timing import Bandwidth, interleaved

DTYPES = [torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16]
FLOOR_FROM = 25e6  # elements: smaller jobs are bound by the cache or by Python


def sample(generator: random.Random, shapes: list[str]) -> Case:
    step_size = generator.choice([*STEP_SIZES, *["Curvature", "None"] * 3])
    optimizer = generator.choice(
        ["SGD"] if step_size in ("Polyak", "StronglyAdapted") else list(OPTIMIZERS)
    )
    interfaces = ["closure"] * 3 + ["measure"] * 2 + ["checkpoint"] * (OPTIMIZERS[optimizer][2] > 0)
    interfaces += ["op"] * 2 * (step_size in ("Curvature", "None"))
    interfaces += ["step"] * 3 * (step_size in ("None", "Normalized", "Clipped", "AutoLR"))
    interface = generator.choice(interfaces)
    variation = generator.choice(["", "channels-last"] + ["groups", "fresh"] * (interface != "op"))
    state_dtypes = [None, None, torch.float32, torch.bfloat16, torch.int8, torch.int8]
    state_dtype = generator.choice(state_dtypes[: 4 if optimizer == "AMSGrad" else None])
    return Case(
        generator.choice(shapes),
        optimizer,
        step_size,
        generator.choice(DTYPES),
        interface,
        variation,
        state_dtype=state_dtype,
    )


def measure(case: Case, threads: int, bandwidth: Bandwidth, seconds: float) -> dict[str, Any]:
    torch.set_num_threads(threads)
    device = torch.device(case.device)
    modes = peers.fastest_modes(OPTIMIZERS[case.optimizer][0], device)
    # One peer at a time on the largest shapes, for memory: fused where it exists, else the loop.
    modes = modes if case.elements < 5e7 else [modes[0] if "fused" in modes else "loop"]
    contenders = {"ours": case.ours(), **{mode: case.peer(mode) for mode in modes}}
    is_large = case.elements >= FLOOR_FROM
    times = interleaved(contenders | ({"floor": bandwidth} if is_large else {}), device, seconds)
    ours = times["ours"] / case.steps_per_call
    return asdict(case) | {
        "dtype": str(case.dtype).removeprefix("torch."),
        "state_dtype": str(case.state_dtype).removeprefix("torch."),
        "elements": case.elements,
        "threads": threads,
        "ms": ours * 1e3,
        "speedup": min(times[mode] for mode in modes) / ours,
        "of_floor": case.floor_bytes / bandwidth.bytes * times["floor"] / ours
        if is_large
        else None,
    }


def report(cells: list[dict[str, Any]], count: int) -> str:
    def span(values: list[float], form: str) -> str:
        return " / ".join(format(f(values), form) for f in (min, median, max)) if values else ""

    kinds: dict[str, list[dict[str, Any]]] = {}
    for cell in cells:
        kinds.setdefault(
            "checkpoint" if cell["interface"] == "checkpoint" else cell["step_size"], []
        ).append(cell)
    summary = [
        [
            kind,
            len(own),
            span([c["speedup"] for c in own], ".2f"),
            span([c["of_floor"] for c in own if c["of_floor"]], ".0%"),
        ]
        for kind, own in sorted(kinds.items())
    ]
    tables = [
        markdown_table(
            ["Step size", "Cells", "Speed-up (min / median / max)", "Share of the floor"], summary
        )
    ]
    names = [
        "shapes",
        "optimizer",
        "step_size",
        "dtype",
        "state_dtype",
        "interface",
        "variation",
        "threads",
    ]
    for figure, form in (("speedup", ".2f"), ("of_floor", ".0%")):
        worst = sorted((c for c in cells if c[figure]), key=lambda cell: cell[figure])[:count]
        rows = [
            [*(c[name] for name in names), f"{c['ms']:.3g}", format(c[figure], form)] for c in worst
        ]
        tables.append(markdown_table([*names, "ms", figure], rows))
    return "\n\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each cell")
    parser.add_argument(
        "--gigabytes", type=float, default=19, help="leave out cells that need more"
    )
    parser.add_argument("--worst", type=int, default=10)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    generator, bandwidth = random.Random(args.seed), Bandwidth(torch.device("cpu"))
    cells: list[dict[str, Any]] = []
    with tqdm(total=args.cells, disable=None) as progress:
        while len(cells) < args.cells:
            case, threads = sample(generator, args.shapes), generator.choice([1, 2])
            copies = 2 * (4 + OPTIMIZERS[case.optimizer][2] + (case.variation == "fresh")) + 1
            copies += 2 * OPTIMIZERS[case.optimizer][2] * (case.interface == "checkpoint")
            if copies * case.elements * case.dtype.itemsize <= args.gigabytes * 1e9:
                cells.append(measure(case, threads, bandwidth, args.seconds))
                progress.update()
                if args.json:
                    args.json.write_text(json.dumps(cells, indent=1))
    print(report(cells, args.worst))


if __name__ == "__main__":
    main()

"""Prints the time of `opt.step(closure)`, with a probe on every step, beside stock PyTorch's."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import acss_kernels
from benchmarks.optimizers import OPTIMIZERS
from benchmarks.results import markdown_table
from benchmarks.speed import peers
from benchmarks.speed.cases import Case
from benchmarks.speed.shapes import MODELS, NAMES
from benchmarks.speed.timing import Bandwidth, interleaved

PEERS = ("eager loop", "foreach + fused", "torch.compile")


def measure(
    case: Case, backends: Sequence[str], compiles: bool, bandwidth: Bandwidth, seconds: float
) -> dict[str, Any]:
    device = torch.device(case.device)
    contenders = {backend: case.ours(backend) for backend in backends}
    contenders["eager loop"] = case.peer("loop", peers.EagerAcss)
    mode = peers.fastest_modes(OPTIMIZERS[case.optimizer][0], device)[0]
    contenders["foreach + fused"] = case.peer(mode)
    if compiles and case.optimizer in ("SGD", "AdamW"):
        contenders["torch.compile"] = case.peer("loop", peers.CompiledAcss)
    times = interleaved(contenders | {"floor": bandwidth}, device, seconds)
    rate = bandwidth.bytes / times["floor"]
    times["floor"] = case.floor_bytes / rate
    return {"shapes": case.shapes, "optimizer": case.optimizer, "seconds": times, "bandwidth": rate}


def table(rows: list[dict[str, Any]], backends: Sequence[str]) -> str:
    lines = []
    for row in rows:
        times = row["seconds"]
        for backend in backends:
            ours = times[backend]
            cells = [
                f"{times[p] * 1e3:.3g} ({times[p] / ours:.1f}×)" if p in times else "not run"
                for p in PEERS
            ]
            floor = f"{times['floor'] * 1e3:.3g} ({times['floor'] / ours:.0%})"
            lines.append(
                [row["shapes"], row["optimizer"], backend, f"{ours * 1e3:.3g}", *cells, floor]
            )
    return markdown_table(["Shapes", "Rule", "Backend", "acss, ms", *PEERS, "Floor"], lines)


def chart(rows: list[dict[str, Any]], backend: str, path: Path) -> None:
    from benchmarks import figures  # a GPU runner need not have matplotlib

    figure, (panel,) = figures.panels(1, 1, 10, 3.4)
    for offset, peer in enumerate(PEERS, start=-1):
        timed = [(at, row["seconds"]) for at, row in enumerate(rows) if peer in row["seconds"]]
        speedups = [times[peer] / times[backend] for _, times in timed]
        bars = panel.bar([at + 0.28 * offset for at, _ in timed], speedups, 0.28, label=peer)
        panel.bar_label(bars, fmt="%.1f", fontsize=8)
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set_xticks(range(len(rows)), [f"{row['shapes']}\n{row['optimizer']}" for row in rows])
    panel.tick_params(axis="x", labelsize=8)
    panel.set_ylabel("speed-up of acss over")
    figure.legend(ncols=3, loc="outside upper center")
    figures.save(figure, path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=NAMES, default=list(MODELS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=["SGD", "AdamW"])
    parser.add_argument("--compile", nargs="*", choices=NAMES, default=list(MODELS)[:-1],
                        help="shapes on which to wait for torch.compile")  # fmt: skip
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backends", nargs="+")
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"]
    )
    parser.add_argument("--seconds", type=float, default=3.0, help="for each row")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args(arguments)
    backends = args.backends or [acss_kernels.backend_for(args.device)]
    bandwidth, dtype = Bandwidth(torch.device(args.device)), getattr(torch, args.dtype)
    cases = [
        Case(s, o, dtype=dtype, device=args.device) for s in args.shapes for o in args.optimizers
    ]
    rows = []
    for case in tqdm(cases, disable=None):
        rows.append(measure(case, backends, case.shapes in args.compile, bandwidth, args.seconds))
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    print(table(rows, backends))
    if args.chart:
        chart(rows, backends[0], args.chart)
    rates = sorted(row["bandwidth"] / 1e9 for row in rows)
    print(f"\nBandwidth {rates[0]:.0f}–{rates[-1]:.0f} GB/s, {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()

"""Times AdamW on float32 weights with each `state_dtype`, beside PyTorch's and others' 8-bit."""

import argparse
from collections.abc import Sequence
from importlib import import_module

import torch

from benchmarks.results import markdown_table
from benchmarks.speed.cases import LR, Case
from benchmarks.speed.shapes import NAMES
from benchmarks.speed.timing import Timed, interleaved

STATE_DTYPES = (None, torch.bfloat16, torch.int8)
LIBRARIES = {"torchao": "torchao.optim", "bitsandbytes": "bitsandbytes.optim"}


def library_step(name: str, case: Case) -> Timed:
    params, grads, _ = case.tensors(case.module())
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return import_module(LIBRARIES[name]).AdamW8bit(params, LR).step


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=NAMES, default=["resnet18", "gpt2"])
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=[], help="installed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="for each row")
    args = parser.parse_args(arguments)
    rows = []
    for shapes in args.shapes:
        for rule, interface in (("None", "step"), ("Curvature", "closure")):
            cases = [
                Case(shapes, "AdamW", rule, interface=interface, device=args.device, state_dtype=t)
                for t in STATE_DTYPES
            ]
            ours = {str(case.state_dtype): case.ours() for case in cases}
            others = {"stock": cases[0].peer("fused")}
            if rule == "None":
                others |= {name: library_step(name, cases[0]) for name in args.libraries}
            times = interleaved(ours | others, torch.device(args.device), args.seconds)
            cells = [
                f"{times[name] * 1e3:.3g} ({times['stock'] / times[name]:.2f}×)" for name in ours
            ]
            for name in args.libraries:
                gain = times.get(name, 0) / times[str(torch.int8)]
                cells.append(f"{times[name] * 1e3:.4g} ({gain:.0f}× ours)" if gain else "")
            rows.append([shapes, rule, f"{times['stock'] * 1e3:.3g}", *cells])
            del ours, others
    header = ["Model", "Rule", "Stock, ms", "float32", "bfloat16", "int8", *args.libraries]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()

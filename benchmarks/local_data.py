"""Readers for the public data sets that benchmarks take from a `--data` folder."""

import csv
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

EXPECTED = {
    "cola": ("in_domain_train.tsv",),
    "ionosphere": ("ionosphere.csv",),
    "mammographic": ("mammographic_masses.data",),
    "mnist": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
    "tinyshakespeare": ("input.txt",),
}


def files(data: Path, name: str) -> list[Path]:
    paths = [data / name / file for file in EXPECTED[name]]
    if not all(path.is_file() for path in paths):
        expected = ", ".join(map(str, paths))
        raise FileNotFoundError(f"the {name} data is missing: expected {expected}")
    return paths


def _rows(path: Path, delimiter: str) -> list[list[str]]:
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    rows = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    return [row for row in rows if any(cell.strip() for cell in row)]


def mnist(data: Path) -> tuple[Tensor, Tensor]:
    """The 10,000 images of MNIST's test split, with pixels in [−1, 1], and their labels."""
    images, labels = (
        bytearray(gzip.decompress(path.read_bytes())) for path in files(data, "mnist")
    )
    pixels = torch.frombuffer(images, dtype=torch.uint8, offset=16).view(-1, 1, 28, 28)
    return pixels / 127.5 - 1, torch.frombuffer(labels, dtype=torch.uint8, offset=8).long()


def cola(data: Path) -> tuple[list[str], list[int]]:
    rows = _rows(files(data, "cola")[0], "\t")
    return [row[3] for row in rows], [int(row[1]) for row in rows]


def shakespeare(data: Path) -> str:
    return files(data, "tinyshakespeare")[0].read_text(encoding="utf-8-sig")


def logistic_problem(data: Path, name: str) -> tuple[Tensor, Tensor]:
    """The training rows and ±1 labels of ionosphere or mammographic, as the slides prepare them."""
    rows = _rows(files(data, name)[0], ",")
    x = np.array([[0 if cell == "?" else float(cell) for cell in row[:-1]] for row in rows])
    y = np.array([{"g": 1.0, "b": -1.0, "1": 1.0, "0": -1.0}[row[-1].strip()] for row in rows])
    x = x[:, x.std(0) > 0]
    x = np.char.mod("%g", (x - x.mean(0)) / x.std(0, ddof=1)).astype(float)
    order = np.arange(len(x))
    np.random.default_rng(1234567).shuffle(order)
    kept = order[len(x) // 5 :]
    return torch.tensor(np.column_stack([x[kept], np.ones(len(kept))])), torch.tensor(y[kept])

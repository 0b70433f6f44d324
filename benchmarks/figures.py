"""Figures that are drawn without a screen."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    figure = Figure((width, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)
    print(f"Wrote {path}")

"""The grid's table, loss curves and rank heat map."""

from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator

from benchmarks import figures
from benchmarks.results import markdown_table

# For each (optimizer, with ACSS): the training loss by seed and epoch.
Curves = dict[tuple[str, bool], np.ndarray]
# The paper's Table 5: CoLA's training loss in epoch 5, plain and with ACSS.
TABLE_5 = {
    "SGD": (0.616, 0.603),
    "HeavyBall": (0.609, 0.595),
    "NAG": (0.609, 0.595),
    "Adagrad": (0.591, 0.588),
    "RMSProp": (0.611, 0.522),
    "RMSPropMomentum": (0.610, 0.525),
    "Adadelta": (0.593, 0.616),
    "Adam": (0.596, 0.528),
    "AdamW": (0.597, 0.528),
    "AMSGrad": (0.596, 0.528),
    "NAdam": (0.602, 0.534),
    "NAdamW": (0.605, 0.534),
}


def _optimizers(curves: Curves) -> list[str]:
    return list(dict.fromkeys(optimizer for optimizer, _ in curves))


def table(name: str, curves: Curves) -> str:
    epochs = next(iter(curves.values())).shape[1]
    is_table_5 = name == "cola" and epochs >= 5
    epoch, rows = 5 if is_table_5 else epochs, []
    for optimizer in _optimizers(curves):
        rows.append([optimizer])
        for with_acss in (False, True):
            losses = curves[optimizer, with_acss][:, epoch - 1]
            rows[-1] += [f"{losses.mean():.3f} ± {losses.std():.3f}"]
            rows[-1] += [f"{TABLE_5[optimizer][with_acss]:.3f}"] * is_table_5
    header = ["Plain", "Paper, plain", "ACSS", "Paper, ACSS"] if is_table_5 else ["Plain", "ACSS"]
    return markdown_table([f"Loss in epoch {epoch}", *header], rows)


def draw_curves(name: str, curves: Curves, path: Path) -> None:
    optimizers = _optimizers(curves)
    columns = min(6, len(optimizers))
    rows = -(-len(optimizers) // columns)
    figure, axes = figures.panels(rows, columns, max(4, 2 * columns), 0.4 + 2 * rows)
    for optimizer, panel in zip(optimizers, axes, strict=False):
        for with_acss, label in enumerate(("plain", "ACSS")):
            losses = curves[optimizer, bool(with_acss)]
            epochs = np.arange(1, losses.shape[1] + 1)
            panel.plot(epochs, losses.mean(0), marker=".", label=label)
            panel.fill_between(epochs, losses.min(0), losses.max(0), alpha=0.2)
        panel.set_title(optimizer, fontsize=10)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes[0].legend()
    figure.suptitle(f"{name}: training loss by epoch (mean and range over seeds)", parse_math=False)
    figures.save(figure, path)


def draw_ranks(grids: dict[str, Curves], path: Path) -> None:
    labels, rows = [], []
    for name, curves in grids.items():
        means = np.array([losses.mean(0) for losses in curves.values()])
        for epoch in sorted({min(5, means.shape[1]), means.shape[1]}):
            labels.append(f"{name}, epoch {epoch}")
            rows.append(means[:, epoch - 1].argsort().argsort() + 1)  # NaN comes last
    names = [optimizer + " + ACSS" * with_acss for optimizer, with_acss in curves]
    order = np.mean(rows, 0).argsort()
    ranks = np.array(rows)[:, order]
    figure, (panel,) = figures.panels(1, 1, 3 + 0.35 * len(names), 2.2 + 0.35 * len(rows))
    panel.imshow(ranks, cmap="coolwarm", aspect="auto")
    for (row, column), rank in np.ndenumerate(ranks):
        panel.text(column, row, rank, ha="center", va="center")
    panel.set_xticks(range(len(names)), [names[at] for at in order], rotation=45, ha="right")
    panel.set_yticks(range(len(labels)), labels, parse_math=False)
    panel.set_title("Rank by training loss (1 is lowest)")
    figures.save(figure, path)

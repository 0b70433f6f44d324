"""The scripts that rerun the ACSS paper's experiments."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.paper import costs, grid, lr_sweep, paths
from benchmarks.paper.loading import load
from benchmarks.paper.networks import network

END_POINTS = {  # of SGD and HeavyBall, from an independent implementation
    "Beale": [(1.240, 2.003), (2.955, 0.497)],
    "Himmelblau": [(-3.531, 3.649), (-2.952, 3.214)],
    "Goldstein-Price": [(0.394, -0.740), (0, -1)],
    "Rosenbrock": [(1, 1), (0.999, 1)],
    "Easom": [(3.128, 3.128), (3.136, 3.136)],
    "Ackley": [(-0.001, -0.001), (-0.003, 0)],
    "Three-hump camel": [(-0.041, -0.017), (0.086, 0.036)],
}


@pytest.mark.parametrize("name", END_POINTS)
def test_end_points(name):
    # On Rosenbrock the normalised step ends in a cycle of this width around the minimum.
    tolerance = 3e-3 if name == "Rosenbrock" else 6e-4
    for rule, expected in zip(("SGD", "HeavyBall"), END_POINTS[name], strict=True):
        end = paths.trace(paths.LANDSCAPES[name], rule, paths.STEP_SIZES["ACSS"])[-1]
        assert end.tolist() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", ["Beale", "Himmelblau", "Goldstein-Price"])
def test_the_unnormalised_step_reaches_the_minimum(name):
    landscape = paths.LANDSCAPES[name]
    end = paths.trace(landscape, "SGD", paths.STEP_SIZES["ACSS, unnormalised"])[-1]
    assert end.tolist() == pytest.approx(landscape.minimum, abs=1e-3)


def test_the_path_plots(tmp_path, capsys):
    paths.main(["--functions", "Himmelblau", "--out", str(tmp_path)])
    assert "(-3.531, 3.649)" in capsys.readouterr().out
    assert len(list(tmp_path.glob("paths-*.png"))) == 2


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "mine").mkdir()
    return folder


@pytest.fixture
def images(folder):
    for label, (mode, colour) in enumerate([("L", 0), ("RGB", (255, 0, 0))]):
        (folder / str(label)).mkdir()
        for size in (5, 40):
            Image.new(mode, (size, 9), colour).save(folder / str(label) / f"{size}.png")
    return folder


@pytest.mark.parametrize("family", ["mlp", "cnn", "resnet18"])
def test_an_image_folder_feeds_each_family(images, family):
    data = load(str(images), None)
    assert data.labels.tolist() == [0, 0, 1, 1]
    assert data.inputs.mean((2, 3)).tolist() == [[-1, -1, -1]] * 2 + [[1, -1, -1]] * 2
    model = network(family, data)
    assert model(data.inputs).shape == (4, 2)
    if family == "resnet18":
        assert sum(param.numel() for param in model.parameters()) == 11_176_512 + 513 * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", 'text,label\n"a b, a",x\nNA,y\n'),
        ("saved.csv", "\ufeffText;Label\r\na b, a;x\r\n;\r\nNA; y\r\n"),
        ("train.tsv", "label\ttext\nx\ta b, a\ny\tNA\n"),
        ("train.jsonl", '{"text": "a b, a", "label": 3}\n{"text": "NA", "label": 7}\n'),
    ],
)
def test_a_text_folder(folder, name, content):
    (folder / name).write_bytes(content.encode())
    data = load(str(folder), None)
    assert (data.inputs.tolist(), data.labels.tolist()) == ([[2, 3, 4, 2], [5, 0, 0, 0]], [0, 1])
    model = network("rnn", data)
    torch.testing.assert_close(model(data.inputs)[1:], model(data.inputs[1:, :1]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "header first"),
        ("words,label\na,x\n", "needs a column"),
        ("text,label\na,x\nb,\n", "row 2 .* no label"),
        ("text,label\na,x\nb,X\n", "'x' and 'X'"),
    ],
)
def test_a_bad_table_is_explained(folder, content, cause):
    (folder / "data.CSV").write_text(content)
    with pytest.raises(ValueError, match=cause):
        load(str(folder), None)


def test_an_interrupted_grid_continues(images, tmp_path, monkeypatch):
    arguments = [str(images), "--optimizers", "SGD", "Adam", "--model", "mlp", "--seeds", "1"]
    arguments += ["--out", str(tmp_path / "out")]
    train, started = grid.train, []

    def interrupted_once(data, settings, device):
        started.append((settings["optimizer"], settings["acss"]))
        if len(started) == 3:
            raise KeyboardInterrupt
        return train(data, settings, device)

    monkeypatch.setattr(grid, "train", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        grid.main(arguments)
    grid.main(arguments)
    assert started[3:] == [("Adam", False), ("Adam", True)]
    runs = [json.loads(path.read_text())["result"] for path in tmp_path.glob("out/runs/*.json")]
    assert len(runs) == 4 and all(losses[-1] < losses[0] for losses in runs)
    assert {path.name for path in tmp_path.glob("out/*.png")} == {"curves-mine.png", "ranks.png"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["cifar11"], "cola, mnist, fashion-mnist"),
        (["cola"], "in_domain_train.tsv"),
        (["mnist", "--data", "nowhere"], "t10k-images-idx3-ubyte.gz"),
        (["mnist", "--optimizers", "Lion"], "HeavyBall"),
    ],
)
def test_errors_list_what_is_expected(arguments, expected, capsys):
    with pytest.raises(SystemExit):
        grid.main(arguments)
    assert expected in capsys.readouterr().err.splitlines()[-1]


def test_a_probe_needs_two_more_buffers_and_nothing_between_probes():
    makers = costs.contenders("AdamW")
    assert costs.memory(makers["Base"]) == pytest.approx((2, 3), abs=0.05)
    assert costs.memory(makers["`probe_every=10`"]) == pytest.approx((2, 5), abs=0.05)
    assert costs.memory(makers["`probe_every=1`"])[1] == pytest.approx(5, abs=0.05)


def test_the_learning_rate_sweep(data, tmp_path, monkeypatch):
    task = lr_sweep.TASKS["softmax_constant_lr"](data)
    task.steps = 24
    monkeypatch.setitem(lr_sweep.TASKS, "softmax_constant_lr", lambda data: task)
    monkeypatch.setattr(lr_sweep, "LRS", np.array([1e-4, 1.0]))
    lr_sweep.main(
        [
            "--data",
            str(data),
            "--task",
            "softmax_constant_lr",
            "--seeds",
            "1",
            "--out",
            str(tmp_path),
        ]
    )
    runs = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/*.json")]
    shares = {
        run["settings"]["lr"]: run["result"]["capped_share"]
        for run in runs
        if (run["settings"]["optimizer"], run["settings"]["rule"]) == ("SGD", "Curvature")
    }
    assert shares == {1e-4: 1, 1.0: 0}
    assert all(math.isfinite(run["result"]["loss"]) for run in runs)

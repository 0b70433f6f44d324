"""The convergence benchmark's command, on one task cut short."""

import re
from dataclasses import replace

import torch

from benchmarks.convergence import __main__ as command
from benchmarks.convergence import comparison


def test_a_second_run_repeats_only_what_has_changed(tmp_path, monkeypatch, capsys, request):
    request.addfinalizer(lambda threads=torch.get_num_threads(): torch.set_num_threads(threads))
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    task = replace(comparison.TASKS["regression"](tmp_path), steps=80, seeds=1)
    monkeypatch.setattr(command, "TUNING", [make := lambda _: task])
    monkeypatch.setitem(comparison.TASKS, "regression", make)
    arguments = ["--data", str(tmp_path), "--tasks", "regression", "--out", str(tmp_path)]
    command.main(arguments)
    first = capsys.readouterr().out
    assert float(re.search(r"regression +\| ([\d.]+)", first)[1]) < 10  # from about 230
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")

    rerun = set()
    monkeypatch.setattr(comparison, "train", lambda _, method, seed: rerun.add(method.func) or 1.0)
    command.main(arguments)
    assert capsys.readouterr().out == first and not rerun
    monkeypatch.setattr(comparison, "_RULE_SOURCE", "another rule")
    command.main(arguments)
    assert rerun == set(comparison.methods.AUTOMATIC)

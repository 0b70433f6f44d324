import json
import sys

import torch

from benchmarks import gpu_check
from benchmarks.gpu_check import Stage


def test_no_gpu_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main(["--out", str(tmp_path)]) == 1
    (stage,) = json.loads((tmp_path / "report.json").read_text())["stages"]
    assert "no CUDA device" in stage["failure"]


def test_one_run_reports_every_failure(tmp_path, monkeypatch):
    def python(name, code, seconds=60):
        return Stage(name, [sys.executable, "-c", code], seconds)

    phases = [
        [python("fails", "print('why'); exit(3)"), Stage("missing", [tmp_path / "absent"], 60)],
        [python("hangs", "import signal; signal.pause()", seconds=0.2)],
        [python("passes", "")],
    ]
    monkeypatch.setattr(gpu_check, "plan", lambda out, rehearses: phases)
    assert gpu_check.main(["--out", str(tmp_path), "--rehearse"]) == 1
    fails, missing, hangs, passes = json.loads((tmp_path / "report.json").read_text())["stages"]
    assert (fails["failure"], fails["output"]) == ("exit status 3", "why\n")
    assert "absent" in missing["failure"] and "stopped" in hangs["failure"]
    assert passes["failure"] is None


def test_the_time_limits_add_up_to_under_eight_minutes(tmp_path):
    phases = gpu_check.plan(tmp_path, rehearses=False)
    assert sum(max(stage.seconds for stage in phase) for phase in phases) < 480


def test_it_runs_the_16_bit_tests_and_times_the_largest_model_first(tmp_path):
    stages = {
        s.name: list(map(str, s.command))
        for phase in gpu_check.plan(tmp_path, False)
        for s in phase
    }
    assert {"tests/test_state.py", "tests/test_gpu.py", "tests/test_faults.py"} <= set(
        stages["tests"]
    )
    assert "tests/test_gpu_training.py" in stages["training"]
    assert stages["speed"][stages["speed"].index("--shapes") + 1] == "gpt2"

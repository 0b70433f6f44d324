"""The examples, and the Python blocks of the README and the docs, as a reader would run them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_module(f"examples.{name}", run_name="__main__")
        return capsys.readouterr().out

    return run


def test_digits(run_example):
    output = run_example("digits")
    assert min(map(float, re.findall(r"accuracy ([\d.]+)%", output))) > 95
    assert re.search(r"Speed-up over PyTorch: [\d.]+×", output) and "bit for bit: True" in output
    assert float(re.search(r"PyTorch's weights: (\S+)", output)[1]) < 1e-2


def final_losses(output):
    return [float(loss) for loss in re.findall(r"Final loss: ([\d.]+)", output)]


@pytest.mark.parametrize(
    "name", ["mixed_precision", "with_accelerate", "compiled", "with_lightning"]
)
def test_a_stack_learns(run_example, name):
    (loss,) = final_losses(run_example(name))
    assert loss < 0.2  # from about 0.9


def test_ddp_and_fsdp2_agree(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*launcher, *loopback, "-m", "examples.distributed"]
    ddp, fsdp2 = final_losses(subprocess.check_output(command, cwd=ROOT, text=True))
    assert ddp < 0.2 and fsdp2 == pytest.approx(ddp, abs=2e-3)


def test_finetuning_distilgpt2(run_example):
    output = run_example("finetune_distilgpt2", "--steps", 12)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", output).groups())
    assert after < before - 0.05


def test_the_smoothness_figure(run_example, data, tmp_path):
    run_example("smoothness_bounds", "--data", data, "--out", tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    exec(compile("\n".join(blocks), str(page), "exec"), {"__name__": "docs"})
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target

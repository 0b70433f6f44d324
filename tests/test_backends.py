"""Choosing a backend safely, `python -m acss`, and devices that have no fused kernels."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import acss
from acss import __main__ as command
from acss_kernels import backend_for, backends, gpu, selection, self_check
from acss_kernels.layout import Column, Format, Phase
from acss_kernels.native import extension
from acss_kernels.reference.describe import Addresses
from helpers import assert_same, handing_over

CPU = torch.device("cpu")


@pytest.fixture
def as_if_on_a_gpu(monkeypatch, cuda_shim):
    """The CPU gets a GPU's list of backends, whose kernels are emulated."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton cannot interpret in a process that has a GPU")
    monkeypatch.setattr(backends, "candidates", lambda device: ["cuda", "triton", "reference"])
    monkeypatch.setattr(backends, "obstacle", lambda name, device: None)
    monkeypatch.setattr(gpu, "launch_cuda", cuda_shim)
    for cached in (caches := (selection.fault, selection.select_backend)):
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def without_updates(launch):
    return lambda *arguments: None if arguments[2].phase == Phase.UPDATING else launch(*arguments)


def without_8_bit_updates(launch):
    def is_coded(kernel):
        return extension.STORAGES[kernel.storage][Column.STATE0] == Format.INT8

    return lambda *arguments: None if is_coded(arguments[2]) else launch(*arguments)


@pytest.mark.filterwarnings("error::RuntimeWarning:acss_kernels")
def test_a_backend_is_checked_once_and_touches_no_generator(as_if_on_a_gpu, monkeypatch):
    monkeypatch.setattr(gpu, "launch_cuda", launches := mock.Mock(wraps=gpu.launch_cuda))
    before = torch.get_rng_state()
    assert backend_for("cpu") == backend_for("cpu", "cuda") == "cuda"
    assert launches.call_count == 5 + 4  # a Curvature step, and two 8-bit updates
    assert_same(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (without_updates, "differs"),
        (without_8_bit_updates, "differs"),
        (lambda _: mock.Mock(side_effect=OSError("no room")), "no room"),
    ],
)
def test_the_next_backend_takes_over_with_one_warning(as_if_on_a_gpu, monkeypatch, damage, reason):
    monkeypatch.setattr(gpu, "launch_cuda", damage(gpu.launch_cuda))
    param = torch.ones(3)
    param.grad = torch.ones(3)
    with pytest.warns(RuntimeWarning, match=f"'triton' backend.*'cuda'.*{reason}") as caught:
        for _ in range(2):
            acss.SGD([param], lr=0.25, step_size=None).step()
    assert sum("acss uses" in str(each.message) for each in caught) == 1
    assert param.tolist() == [0.5] * 3
    with pytest.raises(RuntimeError, match=f"backend='cuda' cannot run.*{reason}"):
        acss.SGD([param], backend="cuda")


def test_nobody_gets_the_slow_backend_untold():
    with pytest.warns(RuntimeWarning, match="several times slower"):
        assert selection.select_backend.__wrapped__(None, torch.device("mps")).name == "reference"


def test_triton_is_tried_on_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert backends.candidates(torch.device("cuda")) == ["triton", "reference"]


def test_the_reference_waits_no_more_for_more_tensors():
    def waits(count):
        params = [torch.ones(3) for _ in range(count)]
        optimizer = acss.NAdam(params, backend="reference")
        closure = handing_over(
            optimizer, params, *([torch.rand(3) for _ in params] for _ in range(2))
        )
        optimizer.step(closure)
        with torch.profiler.profile() as profile:
            optimizer.step(closure)
        return [
            sum(e.name == name for e in profile.events()) for name in ("aten::item", "aten::sqrt")
        ]

    assert waits(2) == waits(40)


def test_a_device_with_opaque_pointers_and_no_float64():
    subprocess.run([sys.executable, Path(__file__).with_name("opaque_device.py")], check=True)


def test_overlap_is_told_by_storage_where_addresses_are_handles():
    buffer, other, addresses = (
        torch.ones(8, device="meta"),
        torch.ones(8, device="meta"),
        Addresses(),
    )
    assert buffer.data_ptr() == other.data_ptr()
    assert (
        addresses.of(buffer[2:]) - addresses.of(buffer)
        == 8
        < addresses.of(other) - addresses.of(buffer)
    )


def test_the_command():
    output = subprocess.check_output([sys.executable, "-m", "acss", "--json"], cwd="/", timeout=120)
    found = json.loads(output)
    assert found["versions"]["torch"] == torch.__version__
    assert found["devices"][0]["default"] == "cpu"
    assert found["devices"][0]["backends"]["cpu"]["speed_up"] > 0


def test_the_command_fails_on_a_mismatch(monkeypatch, capsys):
    def run_wrongly(job, launch, run=backends.load("cpu").run):
        run(job, launch)
        job.operands.columns[Column.PARAM][0][-1] += 0.1

    monkeypatch.setattr(backends, "_run_on_cpu", run_wrongly)
    assert command.main([]) == 1
    assert "cpu: wrong: in torch.float32, its result" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_backend_passes_the_check_of_8_bit_state(target, dtype):
    backend, device = backends.load(target.backend), torch.device(target.device)
    assert self_check.mismatch(backend, device, dtype, self_check.steps_in_8_bits) is None


def test_the_command_fails_on_wrong_8_bit_state(monkeypatch, capsys):
    def run_wrongly(job, launch, run=backends.load("cpu").run):
        run(job, launch)
        for scales in job.operands.columns[Column.SCALES] or ():
            scales[-1, -1] += 1 << 7  # twice the values, in one block

    monkeypatch.setattr(backends, "_run_on_cpu", run_wrongly)
    assert command.main([]) == 1
    assert "cpu: wrong: in torch.float32 with 8-bit state" in capsys.readouterr().out

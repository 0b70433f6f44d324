"""What can be shown about the GPU kernels without a GPU, beyond running them in emulation."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import acss
import machine_code
from acss_kernels import backends
from acss_kernels.backends import pointers
from acss_kernels.native import extension
from helpers import handing_over

pytest.importorskip("triton")
each_architecture = pytest.mark.parametrize("architecture", [80, 90])


def assert_wide_and_without_spills(kernels):
    for name, counts in kernels.items():
        assert counts["loads"] >= 2 and not counts["spills"], (name, counts)
        assert counts["stores"] >= 2 or "sums" in name, (name, counts)


@each_architecture
def test_tritons_machine_code(architecture):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, machine_code.__file__, str(architecture)]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert len(kernels) >= 22
    assert_wide_and_without_spills(kernels)


@pytest.mark.skipif(not extension.WITH_CUDA, reason="built without nvcc")
@each_architecture
def test_cudas_machine_code(architecture):
    kernels = machine_code.describe(extension.__file__, "-arch", f"sm_{architecture}")
    assert len(kernels) == 4 * (1 + 3 * len(extension.RULES))
    assert_wide_and_without_spills(kernels)
    assert ".sm_90.ptx" in machine_code.cuobjdump("--list-ptx", extension.__file__)


@pytest.mark.parametrize("target", ["cuda", "triton"], indirect=True)
@pytest.mark.parametrize("tensors", [1, 12])
@pytest.mark.parametrize("dtypes", [[torch.float64], [torch.float32, torch.float64]])
def test_launches_do_not_depend_on_the_number_of_tensors(target, tensors, dtypes, monkeypatch):
    params = [torch.ones(3, dtype=d, device=target.device) for d in dtypes * tensors]
    optimizer = acss.AdamW(params, backend=target.backend)
    closure = handing_over(optimizer, params, [torch.rand_like(param) for param in params])
    optimizer.step(closure)
    monkeypatch.setattr(pointers, "Kernel", launches := mock.Mock(wraps=pointers.Kernel))
    optimizer.step(closure)
    is_fused = target.backend == "cuda" and len(dtypes) == 1
    assert launches.call_count == (2 if is_fused else 3) * len(dtypes)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_named_backend_runs_or_raises():
    with pytest.raises(RuntimeError, match="NVIDIA GPU"):
        acss.SGD([torch.ones(1)], backend="cuda")
    assert backends.backend_for("cpu") == "cpu"

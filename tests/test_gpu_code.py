"""What can be shown about the GPU kernels without a GPU, beyond running them in emulation."""

import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import acss
import machine_code
from acss_kernels import backend_for, gpu
from acss_kernels.native import extension
from helpers import handing_over

pytest.importorskip("triton")
each_gpu_backend = pytest.mark.parametrize("target", ["cuda", "triton"], indirect=True)


# Kernels whose accesses are narrow, by their names in Triton and their mangled ones in CUDA.
UNTUNED = re.compile(
    r"int8|(FormatE|LS\d_)5E"  # 8-bit state
    r"|float64 torch.b?float[13]|FormatE1EEES\d_NS"  # float64 weights with narrower state
    r"|16 torch.float32 torch.b|16ENS_9FullWidthIfLNS_6FormatE0EEE(NS_8B|S4_)"  # 16, 32 and 16 bits
)


def assert_sweeps_are_lean(kernels):
    for name, code in kernels.items():
        assert not code["atomics"], (name, code)
        if UNTUNED.search(name):
            assert not code["spills"], (name, code)
        elif "decide" not in name:
            assert code["KB in flight"] >= 32, (name, code)
            assert not (code["spills"] or code["other loads"]), (name, code)
            assert code["wide stores"] or "reduce" in name, (name, code)


def compiled_by_triton(*target):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, machine_code.__file__, *target]
    return json.loads(subprocess.check_output(command, env=environment))


def test_tritons_machine_code():
    kernels = compiled_by_triton("cuda", "90")
    assert len(kernels) == 2 + len(extension.RULES) + len(extension.STORAGES)
    assert_sweeps_are_lean(kernels)
    common = ["reduce", *(f"update {rule}{' torch.float32' * 3}" for rule in ("sgd", "adam"))]
    assert all(kernels[name]["registers"] <= 64 for name in common), kernels


@pytest.mark.parametrize("target", [("cuda", "75"), ("hip", "gfx942")], ids=str)
def test_triton_compiles_for_other_cards(target):
    assert len(compiled_by_triton(*target)) == 3


@pytest.mark.skipif(not extension.WITH_CUDA, reason="built without nvcc")
@pytest.mark.parametrize("architecture", [80, 90])
def test_cudas_machine_code(architecture):
    kernels = machine_code.describe(extension.__file__, "-arch", f"sm_{architecture}")
    assert len(kernels) == 2 + len(extension.STORAGES) * len(extension.RULES)
    assert_sweeps_are_lean(kernels)
    # The mangled names of the sums, and of SGD and Adam with three float32s or three bfloat16s.
    common = [
        n
        for n in kernels
        if re.search(r"reduce|(3Sgd|4Adam).*(fLNS_6FormatE0EEE|8Bfloat16E)(S\d_){2}E", n)
    ]
    assert len(common) == 5 and all(kernels[name]["registers"] <= 64 for name in common)
    assert ".sm_90.ptx" in machine_code.cuobjdump("--list-ptx", extension.__file__)


def warmed_up(target, dtypes, **options):
    params = [torch.ones(3, dtype=dtype, device=target.device) for dtype in dtypes]
    optimizer = acss.AdamW(params, backend=target.backend, **options)
    grads = [torch.rand_like(param) for param in params]
    closure = handing_over(optimizer, params, grads, [grad * 0.85 for grad in grads])
    for _ in range(2):
        optimizer.step(closure)
    return optimizer, closure


@each_gpu_backend
@pytest.mark.parametrize("tensors", [1, 12])
@pytest.mark.parametrize("dtypes", [[torch.float64], [torch.float32, torch.float64]])
def test_launches_do_not_depend_on_the_number_of_tensors(target, tensors, dtypes, monkeypatch):
    optimizer, closure = warmed_up(target, dtypes * tensors)
    monkeypatch.setattr(gpu, "Kernel", launches := mock.Mock(wraps=gpu.Kernel))
    optimizer.step(closure)
    assert launches.call_count == 3 + 2 * len(dtypes)


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_a_table_is_uploaded_only_when_an_address_has_changed(target, monkeypatch):
    optimizer, closure = warmed_up(target, [torch.float32] * 12)
    monkeypatch.setattr(gpu, "upload", uploads := mock.Mock(wraps=gpu.upload))

    def tables_uploaded():
        uploads.reset_mock()
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step(closure)
        return sum(len(call.args[0]) > 400 for call in uploads.call_args_list)

    assert tables_uploaded() == 0
    param = optimizer.param_groups[0]["params"][5]
    param.data = param.clone()
    assert (tables_uploaded(), tables_uploaded()) == (2, 0)


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_torch_op_computes_beside_a_curvature_steps_kernels(target, dtype):
    optimizer, closure = warmed_up(target, [dtype] * 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step(closure)
    ops = {
        event.name.removeprefix("aten::") for event in profile.events() if "aten::" in event.name
    }
    # These allocate, upload the launch, or read the CPU's generator and, in emulation, the status.
    assert ops <= {
        "empty",
        "empty_strided",
        "to",
        "_to_copy",
        "copy_",
        "pin_memory",
        "_pin_memory",
        "set_",  # on the pinned memory, inside _pin_memory
        "is_pinned",
        "detach",
        "resolve_conj",
        "resolve_neg",
    }


@each_gpu_backend
def test_blocks_that_take_several_chunks_and_rows(target, request):
    if target.backend == "triton" and target.is_emulated:
        pytest.skip("too slow in the interpreter")
    sizes = [5, 0, extension.GPU_CHUNK * (extension.MAX_GPU_BLOCKS - 1) + 9, 4097, 1, 9000]
    params = [torch.full((size,), 3.0, device=target.device) for size in sizes]
    sums = torch.ops.acss.sums(params, [], target.backend)
    assert sums[:, 0].tolist() == [9 * size for size in (*sizes, sum(sizes))]
    saved = [torch.empty_like(param) for param in params]
    torch.ops.acss.probe(
        params, [p.clone() for p in params], saved, torch.tensor(0.5), backend=target.backend
    )
    assert all(
        (param == 1.5).all() and (copy == 3).all()
        for param, copy in zip(params, saved, strict=True)
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_named_backend_runs_or_raises():
    with pytest.raises(RuntimeError, match="NVIDIA GPU"):
        acss.SGD([torch.ones(1)], backend="cuda")
    assert backend_for("cpu") == "cpu"

"""`target` runs a test on each backend. Without a GPU, Triton and CUDA run in emulation."""

import ctypes
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest
import torch

from acss_kernels import gpu, selection
from acss_kernels.native import extension

ROOT = Path(__file__).parent.parent
HAS_GPU = torch.cuda.is_available()
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or each TRL Trainer would report itself to the hub
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if isa := os.environ.get("ACSS_TEST_ISA"):
    extension.select_isa(isa)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def is_emulated(self):
        return self.device == "cpu" and self.backend in ("cuda", "triton")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("ACSS_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the public data sets: set ACSS_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def cuda_shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "cuda_shim.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", f"-I{ROOT / 'csrc'}"]
    # A misaligned 128-bit access faults on a GPU, so it must trap here too.
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    source = ROOT / "tests" / "native" / "cuda_shim.cpp"
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
    launch = ctypes.PyDLL(str(library)).launch

    def launch_kernel(settings, rule, kernel, stream):
        arguments = (settings.data_ptr(), rule, *kernel)
        assert launch(*map(ctypes.c_int64, arguments)) == 0, "the kernel's threads deadlocked"

    return launch_kernel


@pytest.fixture(scope="session")
def quick_interpreter():
    """Triton's interpreter swaps in its own builtins for a launch, and again for each call inside
    it, which takes over half of its time. Our own functions need only the first."""
    from triton.runtime.interpreter import InterpretedFunction

    slow_call = InterpretedFunction.__call__

    def call(function, *args, **kwargs):
        if function.fn.__module__.startswith("acss_kernels"):
            return function.rewrite()(*args, **kwargs)
        return slow_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call


@pytest.fixture(params=["cpu", "reference", "triton", "cuda"])
def target(request, monkeypatch):
    backend = request.param
    if backend == "triton":
        pytest.importorskip("triton")
        request.getfixturevalue("quick_interpreter")
    if not HAS_GPU:
        # The check on first use has tests of its own, and is slow in emulation.
        real = selection.fault
        monkeypatch.setattr(selection, "fault", lambda n, d: None if n == backend else real(n, d))
    if backend == "cuda" and not HAS_GPU:
        monkeypatch.setattr(gpu, "launch_cuda", request.getfixturevalue("cuda_shim"))
    yield Target(backend, "cuda" if HAS_GPU and backend != "cpu" else "cpu")
    selection.select_backend.cache_clear()


@pytest.fixture(params=[0, 1], ids=["eager process", "compiling process"])
def either_process(request, monkeypatch):
    """Once torch.compile has been called, an optimizer's first step starts with a rehearsal."""
    monkeypatch.setattr("acss.probe.observer.compiled_function_count", lambda: request.param)

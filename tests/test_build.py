"""The build with an nvcc that is old or broken. A stand-in for CMake records what it is asked."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pybind11 = pytest.importorskip("pybind11")
pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def configure(folder, nvcc, cuda="AUTO"):
    settings = [f"-DACSS_CUDA={cuda}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    command = ["cmake", "-S", ROOT, "-B", folder / "build", f"-DPython_EXECUTABLE={sys.executable}"]
    environment = {k: v for k, v in os.environ.items() if k != "CUDAARCHS"}
    environment["CUDACXX"] = str(script(folder / "nvcc", nvcc))
    return subprocess.run([*command, *settings], env=environment, capture_output=True, text=True)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_old_nvcc_builds_what_it_can(tmp_path):
    listing = r'[ "$1" = --list-gpu-arch ] && exec printf "compute_70\ncompute_75\ncompute_80\n"'
    result = configure(tmp_path, f'{listing}\nexec {shutil.which("nvcc")} "$@"')
    assert result.returncode == 0 and "CUDA architectures: 75-real;80\n" in result.stdout


@pytest.mark.parametrize("cuda", ["AUTO", "ON"])
def test_an_nvcc_that_does_not_run(cuda, tmp_path):
    assert (configure(tmp_path, "exit 1", cuda).returncode == 0) == (cuda == "AUTO")


@pytest.mark.parametrize("cuda", ["AUTO", "ON"])
def test_an_nvcc_that_fails_on_our_kernels(cuda, tmp_path):
    log = tmp_path / "log"
    fails_unless_off = f'grep -q ACSS_CUDA=OFF {log} || [ "$1" != --build ]'
    script(tmp_path / "cmake", f'echo "$@" >> {log}; {fails_unless_off}')
    environment = os.environ | {"ACSS_CUDA": cuda, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [sys.executable, "setup.py", "-q", "build_ext", "-b", tmp_path, "-t", tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True)
    assert (result.returncode == 0) == ("ACSS_CUDA=OFF" in log.read_text()) == (cuda == "AUTO")

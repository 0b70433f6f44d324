"""Hands the build to CMakeLists.txt. ACSS_CUDA and ACSS_SANITIZE pass through to it."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        cuda = os.environ.get("ACSS_CUDA", "AUTO")
        try:
            self.run_cmake(output, cuda)
        except subprocess.CalledProcessError:
            if cuda != "AUTO":
                raise
            # An nvcc can be found and still be too old for the kernels, or for the C++ compiler.
            self.warn("the build failed, and is tried again without the CUDA kernels")
            self.run_cmake(output, "OFF")

    def run_cmake(self, output: Path, cuda: str) -> None:
        settings = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "ACSS_CUDA": cuda,
            "ACSS_SANITIZE": os.environ.get("ACSS_SANITIZE", "OFF"),
        }
        # --fresh: an earlier isolated build's cache names tools that have since been deleted.
        configure = ["cmake", "--fresh", "-GNinja", "-S", str(Path(__file__).parent.resolve())]
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run([*configure, "-B", self.build_temp, *defines], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


# A top-level module, so that it is still found when the checkout's packages shadow installed ones.
setup(ext_modules=[Extension("_acss_native", sources=[])], cmdclass={"build_ext": CMakeBuild})

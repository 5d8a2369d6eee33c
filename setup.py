"""Builds the C++ extension. Everything else is declared in pyproject.toml."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext

compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")[0]
# GCC's OpenMP runtime is the one that torch loads on Linux, so the two share a thread pool.
openmp = ["-fopenmp"] if sys.platform == "linux" else []
extension = Pybind11Extension(
    "_fastrobust_C",
    sorted(glob("csrc/*.cpp")),
    depends=sorted(glob("csrc/*.h") + glob("csrc/*.cu")),
    cxx_std=17,
    extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv", *openmp],
    extra_link_args=openmp,
)

# NVCC names another compiler or, if empty, leaves the CUDA kernels out.
nvcc = os.environ.get("NVCC", shutil.which("nvcc")) if sys.platform == "linux" else None
# Machine code for A100 and H100 and their families, and PTX that the driver compiles for others.
TARGETS = ["compute_80,code=sm_80", "compute_90,code=sm_90", "compute_75,code=compute_75"]


class Build(build_ext):
    def build_extension(self, extension: Pybind11Extension) -> None:
        stamp = Path(self.build_temp, "nvcc.txt")  # So that another choice of nvcc rebuilds.
        stamp.parent.mkdir(parents=True, exist_ok=True)
        if not stamp.exists() or stamp.read_text() != str(nvcc):
            stamp.write_text(str(nvcc))
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        try:
            if nvcc:
                self.add_cuda(extension)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"{error}\nTo install without the CUDA kernels, set NVCC to nothing: NVCC=")
        super().build_extension(extension)

    def add_cuda(self, extension: Pybind11Extension) -> None:
        built = str(Path(self.build_temp, "cuda.o"))
        host = ["-ccbin", compiler] if Path(compiler).name != "ccache" else []
        command = [nvcc, *host, "-std=c++17", "-O3", "-Xcompiler=-fPIC"]
        command += ["csrc/cuda.cu", "-o", built]
        subprocess.run([*command, "-c", *(f"-gencode=arch={t}" for t in TARGETS)], check=True)
        # A dry run shows where nvcc keeps its runtime. Linked statically, that needs no driver.
        steps = subprocess.run([*command, "--dryrun"], check=True, capture_output=True, text=True)
        extension.library_dirs += re.findall(r'-L([^"\s]+)', steps.stderr)
        extension.libraries += ["cudart_static", "dl", "rt"]
        extension.extra_objects += [built]
        extension.define_macros += [("FR_CUDA", None)]


# With no compiler the package runs on the PyTorch twins. With one, a failed build is an error.
with ParallelCompile():
    setup(
        ext_modules=[extension] if shutil.which(compiler) else [],
        cmdclass={"build_ext": Build},
    )

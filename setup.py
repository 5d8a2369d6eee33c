"""Builds the C++ extension. Everything else is declared in pyproject.toml."""

import os
import shlex
import shutil
import sys
import sysconfig
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")[0]
# GCC's OpenMP runtime is the one that torch loads on Linux, so the two share a thread pool.
openmp = ["-fopenmp"] if sys.platform == "linux" else []
extension = Pybind11Extension(
    "_fastrobust_C",
    sorted(glob("csrc/*.cpp")),
    depends=sorted(glob("csrc/*.h")),
    cxx_std=17,
    extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv", *openmp],
    extra_link_args=openmp,
)

# With no compiler the package runs on the PyTorch twins. With one, a failed build is an error.
with ParallelCompile():
    setup(ext_modules=[extension] if shutil.which(compiler) else [])

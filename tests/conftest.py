import gc
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

import fastrobust as fr
from tests.check_data import load_check_data

gc.set_threshold(50_000)  # Captures make many objects, and collecting took 7% of the time.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def boolean_splats():
    """Triton's interpreter spreads a scalar comparison as integers, and refuses those as a mask."""
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    from triton.runtime.interpreter import InterpreterBuilder

    splat = InterpreterBuilder.create_splat

    def keeping_booleans(builder, kind, scalar):
        block = splat(builder, kind, scalar)
        block.data = block.data.astype(bool) if scalar.data.dtype == bool else block.data
        return block

    InterpreterBuilder.create_splat = keeping_booleans


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["reference", "fast"])
def backend(request):
    with fr.use_backend(request.param):
        yield request.param


@pytest.fixture
def fast():
    """The fast path at any size, with a fallback as an error."""
    with fr.use_backend("fast"):
        yield


@pytest.fixture(scope="session")
def shared():
    """The loaders of real images and of trained networks."""
    return load_check_data()

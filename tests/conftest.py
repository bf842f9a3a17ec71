import gc
import os
import signal
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

import fastsep

collect_ignore = ["test_cuda_compilation.py"] if sys.platform == "darwin" else []  # CUDA has no compiler there

# Child processes test the same copy of the package, and so share its compile cache.
os.environ["PYTHONPATH"] = str(Path(fastsep.__file__).parents[1])
gc.set_threshold(100_000)  # the compiler allocates millions of objects, and each collection visits every test's modules

# A shell starts background jobs with SIGINT ignored, under which the tests of Ctrl-C would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick",
    deadline=None,
    derandomize=True,
    database=None,
    max_examples=60,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA back end on a GPU, and with large cases too")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--gpu"):
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@cache
def create_simulated_backend():
    from cuda_simulator import SimulatedRuntime

    from fastsep.backends.cuda.backend import CudaBackend

    return CudaBackend(SimulatedRuntime())


@pytest.fixture
def cuda_device(request, monkeypatch):
    """The name of the CUDA back end, which without `--gpu` runs in the simulator."""
    if not request.config.getoption("--gpu"):
        pytest.importorskip("numba_cuda_mlir", reason="it has no build for this platform")
        monkeypatch.setattr("fastsep.backends._create_cuda_backend", create_simulated_backend)
        monkeypatch.setitem(sys.modules, "cupy", create_simulated_backend().array_namespace)
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """The name of each back end."""
    return request.getfixturevalue("cuda_device") if request.param == "cuda" else "cpu"

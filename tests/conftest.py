import functools
import os
import shutil
from pathlib import Path

import pytest

# Compiled kernels are kept between runs of the suite, and apart from the user's own.
os.environ.setdefault("RNNLM_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "rnnlm"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames or "[gpu" in item.name or "-gpu" in item.name:
            item.add_marker("gpu")


@functools.cache
def _gpu_driver():
    from rnnlm.backend.cuda import has_nvidia_gpu, open_gpu

    return open_gpu(0, "float32").driver if has_nvidia_gpu() else None


@pytest.fixture
def gpu():
    if _gpu_driver() is None:
        pytest.skip("needs an NVIDIA GPU")
    return _gpu_driver()


@pytest.fixture
def emulated():
    from emulator import EmulatedDriver

    if not shutil.which("g++"):
        pytest.skip("needs g++ to run CUDA kernels on the host")
    return EmulatedDriver()


@pytest.fixture(params=["emulated", "gpu"])
def driver(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", "emulated", "gpu"])
def open_tuned(request):
    """Opens a tuned back end that takes its threaded and wide paths on small arrays too."""
    from networks import open_cpu

    from rnnlm.backend.cuda.backend import CudaBackend

    def open_in(precision):
        if request.param == "cpu":
            return open_cpu(precision)
        backend = CudaBackend(request.getfixturevalue(request.param), precision)
        backend.wide_from, backend.rows_for_a_block = 64, 2
        return backend

    return open_in

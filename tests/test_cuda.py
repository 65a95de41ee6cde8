"""What is particular to the GPU back end. Most of it runs on the host too, through the emulator."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from networks import (
    MODELS,
    SMALL,
    assert_close,
    make_batch,
    make_graph,
    make_step,
    make_weights,
    train_briefly,
)

from rnnlm.backend import cuda, open_backend
from rnnlm.backend.cuda import source
from rnnlm.backend.cuda.backend import CudaBackend
from rnnlm.backend.cuda.driver import NVRTC_OPTIONS
from rnnlm.backend.cuda.plans import Plan, plans
from rnnlm.backend.plain import Backend
from rnnlm.errors import InputError, RnnlmError
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.model.layer import Shape
from rnnlm.model.parameters import Weights
from rnnlm.trainer import TrainStep
from rnnlm.training.optimizers import AdamW, Sgd


def persistent_launches(step):
    return sum(launch.name.startswith("recur") for launch in step._program.launches)


@pytest.mark.parametrize(
    ("cell", "size", "sequences", "keys"),
    [
        ("lstm", 45, 19, {"units": 8, "warps": 8, "split": 2, "groups": 1, "launches": 1}),
        ("lstm", 70, 9, {"units": 12, "warps": 8, "split": 4, "groups": 1, "launches": 1}),
        ("gru", 33, 21, {"units": 12, "warps": 4, "split": 1, "groups": 2, "launches": 2}),
        ("tanh", 150, 5, {"units": 20, "warps": 8, "split": 1, "groups": 1, "launches": 1}),
    ],
)
def test_persistent_kernels_under_each_kind_of_plan(driver, cell, size, sequences, keys):
    if keys["split"] > 1 and driver.capability < 90:
        pytest.skip("needs thread block clusters")
    backend, graph = CudaBackend(driver, "bfloat16"), make_graph(SMALL | {"cell": cell, "hidden": [size]})

    def forced(layer, backward):
        plan = Plan(size, layer.cell.gates, sequences, backward, **keys)
        return [plan if backward else replace(plan, split=1)]

    backend.plans, shape = forced, Shape(5, sequences)
    assert (
        persistent_launches(make_step(graph, make_weights(backend, graph), shape, Sgd()))
        == 2 * keys["launches"]
    )
    tuned, plain = (
        train_briefly(b, graph, shape, Sgd(), 1.0, spread=0.1) for b in (backend, Backend("bfloat16"))
    )
    assert_close(tuned, plain, 1e-2)


def test_a_card_too_small_for_any_plan_goes_step_by_step(emulated):
    emulated.resident_blocks = lambda kernel: 0
    backend, graph, shape = CudaBackend(emulated), make_graph(MODELS["gru"]), Shape(4, 3)
    assert persistent_launches(make_step(graph, make_weights(backend, graph), shape, Sgd())) == 0
    assert_close(*(train_briefly(b, graph, shape, Sgd(), 1.0) for b in (backend, Backend("bfloat16"))), 3e-2)


@pytest.mark.parametrize("size", [200, 400, 650, 1150, 1500])
@pytest.mark.parametrize("backward", [False, True])
def test_the_published_shapes_have_a_plan_on_an_h100(size, backward):
    assert plans(size, 4, 20, backward, 132, True)


@pytest.mark.parametrize("size", [200, 650, 1150, 1500])
def test_the_published_shapes_at_full_size(gpu, size):
    graph, shape = make_graph({"embedding": 64, "hidden": [size], "tied": False}, words=10_000), Shape(35, 20)
    backends = CudaBackend(gpu, "bfloat16"), CudaBackend(gpu, "bfloat16"), Backend("bfloat16")
    tuned, again, plain = (
        train_briefly(backend, graph, shape, Sgd(), 10.0, spread=0.05) for backend in backends
    )
    assert_close(tuned, plain, 1e-2)
    assert_close(tuned, again, 0)


def test_the_plain_path_trains_on_cupy(gpu):
    graph = make_graph(MODELS["awd"])
    assert_close(
        *(train_briefly(Backend("float64", xp), graph, Shape(4, 3), Sgd(), 1.0) for xp in (gpu.xp, np)), 1e-9
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_model_scores_the_same_on_either_device(gpu, name):
    graph, shape = make_graph(MODELS[name]), Shape(9, 2)
    backends = open_backend("cuda", "float32"), open_backend("cpu", "float32")
    scores = [
        Evaluator(graph, make_weights(b, graph), shape).logprobs(make_batch(shape, 23)) for b in backends
    ]
    np.testing.assert_allclose(*scores, rtol=1e-5)


def test_profiling_times_each_operation(gpu):
    graph, shape = make_graph(MODELS["lstm"]), Shape(4, 3)
    step = make_step(graph, make_weights(CudaBackend(gpu, profile=True), graph), shape, Sgd())
    step(make_batch(shape, 23), 1.0)
    assert step.seconds()["output", "softmax"] > 0


def nvrtc_complaint(library, kernel, capability):
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    text = (source.read("device.cuh") + kernel.source).encode()
    library.nvrtcCreateProgram(ctypes.byref(program), text, b"k.cu", 0, None, None)
    options = [option.encode() for option in (*NVRTC_OPTIONS, "-default-device", f"-arch=sm_{capability}")]
    status = library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    library.nvrtcGetProgramLog(program, log)
    return f"status {status}: {log.value.decode()}" if status else ""


WIDE = SMALL | {"hidden": [1500]}


@pytest.mark.parametrize(
    ("major", "cards"),
    [
        (13, {90: [*MODELS.values(), WIDE], 80: [MODELS["lstm"]], 75: [MODELS["gru"]]}),
        (12, {90: [WIDE | {"output": "class"}], 60: [MODELS["sigmoid"]]}),
    ],
)
def test_every_kernel_compiles_with_nvrtc(emulated, major, cards):
    folders = [Path(folder) for folder in pytest.importorskip("nvidia").__path__]
    found = [path for folder in folders for path in folder.glob(f"*/lib/libnvrtc.so.{major}")]
    if not found:
        pytest.skip(f"needs NVRTC {major}")
    for builtins in found[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    emulated.multiprocessors, jobs = 132, []
    for capability, models in cards.items():
        emulated.capability, emulated.kernels = capability, set()
        for graph in map(make_graph, models):
            weights = Weights(CudaBackend(emulated), graph.tensors)
            rule = AdamW() if graph.output.config.tied else Sgd()
            make_step(graph, weights, Shape(3, 20), rule, clip=1.0, averaging=True)
        weights.backend.scan(*[weights.backend.zeros(4, 3)] * 2, sequences=2)
        jobs += [(kernel, capability) for kernel in emulated.kernels]

    with ThreadPoolExecutor(2) as pool:
        complaint = functools.partial(nvrtc_complaint, ctypes.CDLL(found[0]))
        assert "".join(pool.map(complaint, *zip(*jobs, strict=True))) == ""
    for path in source.KERNELS.glob("*.cu"):
        assert any(kernel.source.endswith(source.read(path.name)) for kernel, _ in jobs), path.name
    assert any(kernel.cluster > 1 for kernel, _ in jobs)


def test_each_model_launches_on_its_own_card_from_any_thread(emulated):
    graph, shape = make_graph(MODELS["lstm"]), Shape(4, 3)
    first, second = (
        Evaluator(graph, make_weights(CudaBackend(card, "float32"), graph), shape)
        for card in (emulated, type(emulated)())
    )
    with ThreadPoolExecutor(1) as pool:
        elsewhere = pool.submit(second.logprobs, make_batch(shape, 23)).result()
    np.testing.assert_array_equal(first.logprobs(make_batch(shape, 23)), elsewhere)


@pytest.mark.parametrize("optimizer", [Sgd(), AdamW()])
def test_a_wrong_kernel_is_caught_on_first_use(driver, optimizer, monkeypatch):
    backend, graph = CudaBackend(driver), make_graph(MODELS["lstm"])
    monkeypatch.setattr(driver, "fingerprint", np.random.default_rng().bytes(16))
    step = make_step(graph, make_weights(backend, graph), Shape(4, 3), optimizer, clip=0.25)
    right = source.read
    with monkeypatch.context() as broken:
        broken.setattr(
            source, "read", lambda file: right(file).replace("return tanhf(x)", "return tanhf(1.2f * x)")
        )
        with pytest.raises(RnnlmError, match="disagree with plain CuPy"):
            step.state.verify(TrainStep)
    step.state.verify(TrainStep)


def test_an_old_card_is_refused_bfloat16(emulated):
    emulated.capability = 70
    assert CudaBackend(emulated, "auto").precision == "float32"
    with pytest.raises(RnnlmError, match="set precision to float32"):
        CudaBackend(emulated, "bfloat16")


def test_running_out_of_memory_names_the_remedy(driver):
    with pytest.raises(MemoryError, match=r"lower train\.batch_size"):
        CudaBackend(driver).zeros(2**30, 2**20)


def test_a_bad_device_number_is_named(gpu):
    with pytest.raises(RnnlmError, match="no device cuda:99"):
        open_backend("cuda:99")


@pytest.mark.parametrize(
    ("major", "remedy"), [(None, "no NVIDIA driver"), (12, "'.[cuda12]'"), (13, "'.[cuda13]'")]
)
def test_a_gpu_that_cannot_be_used(major, remedy, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(cuda, "driver_major", lambda: major)
    monkeypatch.setattr(cuda, "gpu_count", lambda: 0)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RnnlmError, match=re.escape(remedy)):
        open_backend("cuda")
    assert open_backend("auto").description.startswith("cpu")
    assert remedy in caplog.text


@pytest.mark.parametrize("installed", [None, 13000])
def test_an_old_card_is_sent_to_cuda_12(installed, monkeypatch):
    monkeypatch.setattr(cuda, "driver_major", lambda: 13)
    monkeypatch.setattr(cuda, "gpu_count", lambda: 0)
    monkeypatch.setattr(cuda, "compute_capability", lambda number: 70)
    cupy = installed and mock.Mock(**{"cuda.runtime.runtimeGetVersion.return_value": installed})
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(RnnlmError, match=re.escape("'.[cuda12]'")):
        open_backend("cuda")


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("version", "cards", "extra"),
    [("13.0", "9.0 12.0", "cuda13"), ("13.0", "9.0 7.0", "cuda12"), ("12.4", "8.0", "cuda12")],
)
def test_make_setup_chooses_cuda_by_the_driver_and_the_cards(version, cards, extra, tmp_path):
    fake = tmp_path / "nvidia-smi"
    fake.write_text(
        f"#!/bin/sh\n[ $# = 0 ] && echo '| CUDA Version: {version} |' || printf '%s\\n' {cards}\n"
    )
    fake.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["make", "--dry-run", "setup", f"VENV={tmp_path}/venv"]
    assert f"[ptb,{extra}]" in subprocess.check_output(
        command, cwd=Path(__file__).parent.parent, env=environment, text=True
    )


def test_cupy_compiles_in_memory_when_its_cache_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "driver_major", lambda: 13)
    monkeypatch.setattr(cuda, "gpu_count", lambda: 0)
    monkeypatch.setitem(sys.modules, "cupy", None)
    for full in (False, True):
        with mock.patch.dict(os.environ, CUPY_CACHE_DIR=str(tmp_path)):
            if full:
                monkeypatch.setattr(
                    cuda.tempfile, "TemporaryFile", mock.Mock(side_effect=OSError(28, "full"))
                )
            with pytest.raises(RnnlmError, match="CuPy is missing"):
                open_backend("cuda")
            assert ("CUPY_CACHE_IN_MEMORY" in os.environ) == full


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cpu:0"])
def test_a_misspelt_device_is_refused(device):
    with pytest.raises(InputError, match="device must be"):
        open_backend(device)

"""The CPU kernels as other processors would get them, and the threads that run them."""

import gc
import os
import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from networks import MODELS, assert_close, make_graph, open_cpu, products_on, random_floats, train_briefly

from rnnlm.backend.cpu import machine
from rnnlm.backend.cpu.backend import CpuBackend
from rnnlm.model.layer import Shape
from rnnlm.training.optimizers import AdamW

ROOT = Path(__file__).parent.parent
AVX512 = "+sse2,+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512bw,+avx512dq,+avx512bf16,+avx512vnni"
for_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")

# LLVM splits or joins vectors to suit the processor, so any width runs anywhere.
WITH_WIDTH = """
import sys, pytest
from rnnlm.backend.cpu import machine
machine.WIDTH, machine.PANEL, machine.NATIVE_BFLOAT16, machine.VNNI = {}, {}, False, False
machine.AMX = False
chosen = "cpu and (products or softmax or sums or (training_steps and sigmoid and float32))"
files = "tests/test_kernels.py", "tests/test_int16.py", "tests/test_int8.py"
chosen += " or twice_as_close or two_percent or overflow_16"
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *files, "-k", chosen]))
"""

WITH_EMULATED_AMX = """
import sys, pytest
sys.path.insert(0, "tests")
from emulator import emulate_amx
emulate_amx()
files = "tests/test_kernels.py", "tests/test_int8.py", "tests/test_bfloat16x6.py"
chosen = "(cpu and products and bfloat16) or two_percent or wrap_round or number_of_threads or split_products"
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *files, "-k", chosen]))
"""

# Linux refuses a process whose stack for signals has no room for the tile registers.
WITH_AMX_REFUSED = """
import ctypes, sys, numpy as np
stack = ctypes.create_string_buffer(8192)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_long * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
sys.path.insert(0, "tests")
from networks import open_cpu, products_on
from rnnlm.backend.cpu import machine
product = products_on(open_cpu("bfloat16"), np.ones((5, 40)), np.ones((40, 9)))
print(machine.AMX, machine.fastest_precision(), product.mean())
"""

COMPILE_ONLY = """
from rnnlm.backend.cpu import machine
machine.AMX = "amx" in machine.FEATURE_LIST
from rnnlm.backend.cpu import arguments, linking, products
from rnnlm.backend.cpu.formats import bfloat16, int8, int16
for number_format in {}:
    module = linking.optimised_module("multiply", 3, arguments.entry_point(products.multiply, number_format))
    print(linking.target_machine().emit_assembly(module))
"""


def python(program, **environment):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("width", "panel"), [(4, 16), (8, 16), (16, 64)], ids=["neon", "avx2", "avx512"])
def test_kernels_at_another_vector_width(width, panel):
    if width == machine.WIDTH == 8:
        pytest.skip("this processor's own")
    assert " passed" in python(WITH_WIDTH.format(width, panel))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_products_under_an_emulated_amx(tmp_path):
    assert " passed" in python(WITH_EMULATED_AMX, RNNLM_CACHE_DIR=str(tmp_path))


@for_x86
def test_narrow_products_compile_to_amx_instructions():
    features = f"{AVX512},+amx-tile,+amx-bf16,+amx-int8"
    assembly = python(
        COMPILE_ONLY.format("bfloat16, int8"), NUMBA_CPU_NAME="sapphirerapids", NUMBA_CPU_FEATURES=features
    )
    assert all(name in assembly for name in ("ldtilecfg", "tdpbf16ps", "tdpbusd", "tilerelease"))


@for_x86
def test_narrow_products_compile_to_the_dot_product_instructions():
    program = COMPILE_ONLY.format("bfloat16, int16, int8")
    assembly = python(program, NUMBA_CPU_NAME="znver4", NUMBA_CPU_FEATURES=AVX512)
    for instruction in ("vdpbf16ps", "vpdpwssd", "vpdpbusd"):
        products = [line for line in assembly.splitlines() if instruction in line]
        assert len(products) >= 24
        assert all("%zmm" in line for line in products)


@pytest.mark.parametrize(
    ("features", "precision"),
    [
        ("avx2 sse4a", "int16"),
        ("avx2 avx512f avx512vnni avx512bf16 sse4a", "bfloat16"),
        ("avx2 avx512f", "float32"),
        ("avx2 avx512f avx512vnni", "int16"),
        ("avx2 avx512f avx512vnni avx512bf16", "int16"),
        ("avx2 avx512f avx512vnni avx512bf16 amx-bf16", "bfloat16"),
        ("neon bf16", "float32"),
    ],
    ids=["zen 3", "zen 4", "skylake", "ice lake", "cooper lake", "sapphire rapids", "graviton 3"],
)
def test_auto_follows_the_processors_features(features, precision):
    assert machine.fastest_precision(set(features.split())) == precision
    in_training = machine.fastest_step_precision(set(features.split()))
    assert in_training == ("float32" if precision == "float32" else "int8")


@pytest.mark.skipif(not machine.AMX, reason="needs AMX")
def test_a_process_that_is_refused_amx_does_without():
    assert python(WITH_AMX_REFUSED).split() == ["False", "int16", "40.0"]


@pytest.mark.parametrize("name", ["lstm", "tanh", "sampled-tied"])
def test_results_do_not_depend_on_the_number_of_threads(name):
    graph, results = make_graph(MODELS[name] | {"hidden": [70]}, words=211), []
    for threads in (1, 5):
        results.append(train_briefly(open_cpu("float32", threads), graph, Shape(6, 7), AdamW(), 0.01))
    assert_close(*results, 0)


def test_packing_a_large_operand_together_changes_no_product():
    a, b = random_floats(36, 3000, 60)
    np.testing.assert_array_equal(*(products_on(open_cpu("float32", threads), a, b) for threads in (1, 6)))


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_threads_with_sequences_of_their_own_give_the_same_result(name, precision):
    graph, results = make_graph(MODELS[name] | {"hidden": [70]}), []
    for sequences_for_a_thread in (2, 1000):
        backend = CpuBackend(precision, threads=3)
        backend.sequences_for_a_thread = sequences_for_a_thread
        results.append(train_briefly(backend, graph, Shape(30, 11), AdamW(), 0.01))
    assert_close(*results, 0)


def train_on_three_threads(seed):
    backend = open_cpu("float32")
    return train_briefly(backend, make_graph(MODELS["lstm"]), Shape(6, 3 + seed), AdamW(), 0.01, steps=30)


def test_back_ends_work_side_by_side_and_their_threads_end_with_them():
    gc.collect()
    before = threading.active_count()
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(train_on_three_threads, range(2)))
    for seed, result in enumerate(together):
        assert_close(result, train_on_three_threads(seed), 0)
    gc.collect()
    assert threading.active_count() <= before


def test_threads_stay_within_what_the_job_was_given(monkeypatch):
    assert machine.default_threads() <= len(os.sched_getaffinity(0))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert CpuBackend().threads == 1

"""The CPU's int16 products: closer than bfloat16's, at any scale, and with no overflow."""

import numpy as np
import pytest
from networks import (
    MODELS,
    PRODUCT_SIZES,
    assert_close,
    assert_only_its_row_is_spoilt,
    make_graph,
    open_cpu,
    products_on,
    train_briefly,
)
from tiny_models import save_tiny_model

import rnnlm
from rnnlm.backend.cuda.backend import CudaBackend
from rnnlm.backend.plain import Backend
from rnnlm.errors import RnnlmError
from rnnlm.model.layer import Shape
from rnnlm.training.optimizers import Sgd


def products(a, b, threads=3):
    return products_on(open_cpu("int16", threads), a, b)


@pytest.mark.parametrize("sizes", PRODUCT_SIZES)
def test_products_are_twice_as_close_as_bfloat16s(sizes):
    random = np.random.default_rng(0)
    a, b = random.normal(size=sizes[:2]), random.normal(size=sizes[1:])
    backends = open_cpu("int16"), Backend("bfloat16")
    error, bfloat16_error = (np.linalg.norm(products_on(x, a, b) - a @ b) for x in backends)
    assert error < bfloat16_error / 2


def test_each_row_and_column_has_a_scale_of_its_own():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(25, 900)), random.normal(size=(900, 25))
    scales = np.geomspace(1e-12, 1e12, 25)
    results = products(a * scales[:, None], b * scales) / scales[:, None] / scales
    assert np.abs(results - a @ b).max() < 0.005 * 900**0.5


@pytest.mark.parametrize("depth", [1, 2, 4, 831, 832, 5000])
@pytest.mark.parametrize("size", [1e-17, 1.0, 1e15])
def test_the_largest_sums_do_not_overflow(depth, size):
    a = np.zeros((4, depth))
    a[0], a[1], a[2, :4], a[3, -1] = size, -size, size, size
    lengths = np.linalg.norm(a, axis=1)
    assert np.abs((products(a, a.T) - a @ a.T) / lengths / lengths[:, None]).max() < 0.005


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_number_out_of_range_spoils_its_own_row_and_no_other(bad):
    assert_only_its_row_is_spoilt(open_cpu("int16"), bad)


@pytest.mark.parametrize("name", MODELS)
def test_training_steps_are_close_to_float32s(name):
    graph = make_graph(MODELS[name])
    assert_close(
        *(train_briefly(b, graph, Shape(4, 3), Sgd(), 1.0) for b in (open_cpu("int16"), Backend())), 3e-3
    )


def test_the_number_of_threads_changes_nothing():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(170, 900)), random.normal(size=(900, 210))
    np.testing.assert_array_equal(products(a, b, 1), products(a, b, 6))


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_a_gpu_refuses_integers(emulated, precision):
    with pytest.raises(RnnlmError, match=f"no {precision} products"):
        CudaBackend(emulated, precision)


@pytest.mark.parametrize("kind", ["lstm", "sigmoid"])
def test_a_model_scores_nearly_as_in_float32(tmp_path, kind):
    path, lines = save_tiny_model(tmp_path, kind, "stream"), ["the market fell", "the market rose", "a b c"]
    models = (rnnlm.load(path, device="cpu", precision=precision) for precision in ("int16", "float32"))
    actual, expected = ([*model.score(lines), model.perplexity(lines).logprob] for model in models)
    assert actual != expected
    assert actual == pytest.approx(expected, rel=2e-4)

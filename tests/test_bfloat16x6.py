"""Large float32 products on AMX: at least as exact as plain ones."""

import numpy as np
import pytest
from networks import (
    MODELS,
    PRODUCT_SIZES,
    assert_close,
    assert_only_its_row_is_spoilt,
    make_batch,
    make_graph,
    make_weights,
    open_cpu,
    products_on,
    random_floats,
    train_briefly,
)

from rnnlm.backend.cpu import backend as cpu
from rnnlm.backend.cpu import machine
from rnnlm.backend.plain import Backend
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.model.layer import Shape
from rnnlm.training.optimizers import Sgd

pytestmark = pytest.mark.skipif(not machine.AMX, reason="test_processors.py runs it on an emulated AMX")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    for name in ("ROWS", "COLUMNS", "ELEMENTS"):
        monkeypatch.setattr(cpu, f"LEAST_SPLIT_{name}", 1)


def products(a, b, threads=3):
    return products_on(open_cpu("float32", threads), a, b)


@pytest.mark.parametrize("sizes", [*PRODUCT_SIZES, *((6, depth, 70) for depth in (15, 16, 17, 32, 416, 417))])
def test_split_products_are_exact_to_the_last_digits_of_float32(sizes):
    a, b = random_floats(*sizes)
    lengths = np.linalg.norm(a, axis=1)[:, None] * np.linalg.norm(b, axis=0)
    assert np.abs((products(a, b) - a @ b) / lengths).max() < 3e-7


def test_split_products_have_less_error_than_plain_ones(monkeypatch):
    a, b = random_floats(50, 600, 130)
    split = products(a, b)
    monkeypatch.setattr(cpu, "LEAST_SPLIT_ROWS", 51)
    assert np.linalg.norm(split - a @ b) < 0.7 * np.linalg.norm(products(a, b) - a @ b)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_split_products_keep_a_bad_number_to_its_own_row(bad):
    assert_only_its_row_is_spoilt(open_cpu("float32"), bad)


def test_split_products_do_not_depend_on_the_threads():
    a, b = random_floats(230, 500, 140)
    np.testing.assert_array_equal(products(a, b, 1), products(a, b, 6))


@pytest.mark.parametrize("name", MODELS)
def test_training_steps_match_the_plain_path(name):
    graph, backends = make_graph(MODELS[name]), (open_cpu("float32"), Backend())
    assert_close(*(train_briefly(b, graph, Shape(4, 3), Sgd(), 1.0) for b in backends), 1e-4)


def test_scores_match_the_plain_path():
    graph, shape = make_graph(MODELS["lstm"], words=2301), Shape(19, 13)
    scores = [
        Evaluator(graph, make_weights(backend, graph), shape).logprobs(make_batch(shape, 2301, 0))
        for backend in (open_cpu("float32"), Backend())
    ]
    np.testing.assert_allclose(*scores, atol=1e-5)

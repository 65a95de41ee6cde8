"""Large float32 products by Winograd's inner product: as exact as plain ones, at any scale."""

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
from rnnlm.backend.cpu.packing import BLOCK_ROWS
from rnnlm.backend.plain import Backend
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.model.layer import Shape
from rnnlm.training.optimizers import Sgd


@pytest.fixture(autouse=True)
def on_any_processor_and_size(monkeypatch):
    monkeypatch.setattr(machine, "SPARE_ADDERS", True)
    monkeypatch.setattr(cpu, "LEAST_WINOGRAD_ELEMENTS", 1)


def products(a, b, threads=3):
    return products_on(open_cpu("float32", threads), a, b)


@pytest.mark.parametrize(
    "sizes", [*PRODUCT_SIZES, *((6, depth, 70) for depth in (2, 15, 16, 47, 49, 384, 385, 769))]
)
def test_products_are_exact_to_the_last_digits_of_float32(sizes):
    a, b = random_floats(*sizes)
    lengths = np.linalg.norm(a, axis=1)[:, None] * np.linalg.norm(b, axis=0)
    assert np.abs((products(a, b) - a @ b) / lengths).max() < 5e-7


@pytest.mark.parametrize("rows", [2 * BLOCK_ROWS - 1, 3 * BLOCK_ROWS])
def test_blocks_of_whole_tiles_stay_within_their_room(rows):
    a, b = random_floats(rows, 50, 130)
    assert np.abs(products(a, b, threads=1) - a @ b).max() < 1e-4


def test_the_error_is_near_that_of_plain_products(monkeypatch):
    a, b = random_floats(50, 600, 130)
    a, b = np.abs(a), b / 64
    paired = products(a, b)
    monkeypatch.setattr(machine, "SPARE_ADDERS", False)
    plain = products(a, b)
    assert not np.array_equal(paired, plain)
    assert np.linalg.norm(paired - a @ b) < 3 * np.linalg.norm(plain - a @ b)


def test_each_row_and_column_has_a_scale_of_its_own():
    (a, b), scales = random_floats(25, 900, 25), 2.0 ** np.linspace(-36, 36, 25)
    scaled = products(a * scales[:, None], b * scales)
    np.testing.assert_array_equal(scaled / scales[:, None] / scales, products(a, b))


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_number_out_of_range_spoils_its_own_row_and_no_other(bad):
    assert_only_its_row_is_spoilt(open_cpu("float32"), bad)


def test_the_number_of_threads_changes_nothing():
    a, b = random_floats(170, 900, 210)
    np.testing.assert_array_equal(products(a, b, 1), products(a, b, 6))


@pytest.mark.parametrize("least_elements", [1, 150])
@pytest.mark.parametrize("name", MODELS)
def test_training_steps_match_the_plain_path(monkeypatch, name, least_elements):
    monkeypatch.setattr(cpu, "LEAST_WINOGRAD_ELEMENTS", least_elements)
    graph, backends = make_graph(MODELS[name]), (open_cpu("float32"), Backend())
    assert_close(*(train_briefly(b, graph, Shape(4, 3), Sgd(), 1.0) for b in backends), 1e-4)


def test_scores_match_the_plain_path():
    graph, shape = make_graph(MODELS["lstm"], words=1301), Shape(9, 13)
    scores = [
        Evaluator(graph, make_weights(backend, graph), shape).logprobs(make_batch(shape, 1301, 0))
        for backend in (open_cpu("float32"), Backend())
    ]
    np.testing.assert_allclose(*scores, atol=1e-5)

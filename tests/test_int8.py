"""The CPU's int8 products: coarse, but right on average, and by default kept to training steps."""

import itertools

import numpy as np
import pytest
from networks import MODELS, PRODUCT_SIZES, assert_close, make_graph, open_cpu, products_on, train_briefly
from runs import Project
from tiny_models import save_tiny_model

import rnnlm
from rnnlm.backend.cpu import machine
from rnnlm.backend.plain import Backend
from rnnlm.errors import RnnlmError
from rnnlm.model.layer import Shape
from rnnlm.training.optimizers import Sgd


def products(a, b, threads=3):
    return products_on(open_cpu("int8", threads), a, b)


@pytest.mark.parametrize("sizes", PRODUCT_SIZES)
def test_products_are_within_two_percent_at_any_scale(sizes):
    random = np.random.default_rng(0)
    a, b = random.normal(size=sizes[:2]), random.normal(size=sizes[1:])
    rows, columns = np.geomspace(1e-12, 1e12, sizes[0])[:, None], np.geomspace(1e12, 1e-12, sizes[2])
    for result in products(a * rows, b * columns) / rows / columns:
        assert np.linalg.norm(result - a @ b) < 0.02 * np.linalg.norm(a @ b)


def test_a_softmaxs_small_gradients_are_not_lost():
    """Each is a twentieth of a unit or so, and together they cancel the target's."""
    gradient = np.random.default_rng(0).exponential(size=(400, 1600))
    gradient /= gradient.sum(axis=1, keepdims=True)
    gradient[:, 0] -= 1
    assert np.abs(products(gradient, np.ones((1600, 3))).mean(axis=1)).max() < 0.015


@pytest.mark.parametrize("depth", [1, 3, 1664, 1665, 5000])
def test_the_largest_numbers_do_not_wrap_round(depth):
    a = np.random.default_rng(0).normal(size=(300, 1)) * np.ones(depth)
    np.testing.assert_allclose(products(a, a.T), np.tile(a @ a.T, (4, 1, 1)), rtol=0.01)


def test_no_pattern_of_signs_can_overflow_16_bits():
    """AVX2 adds four products in that many. Each column here has another pattern, against A's largest."""
    b = np.array([*itertools.product([-1.0, 0.0, 1.0], repeat=8)]).T * np.linspace(0.9, 1, 8)[:, None]
    a = np.array([[1.0] * 8, [-1.0] * 8])
    np.testing.assert_allclose(products(a, b), np.tile(a @ b, (4, 1, 1)), atol=0.15)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_and_column(bad):
    a, b = np.ones((5, 40)), np.ones((40, 20))
    a[1, 7], a[2], b[3, 19] = bad, 0, -bad
    results = products(a, b)
    assert not np.isfinite(results[:, 1]).any() and not np.isfinite(results[:, :, 19]).any()
    np.testing.assert_allclose(results[:, [0, 2, 3], :19], np.tile([[40], [0], [40]], (4, 1, 19)), rtol=0.01)


def test_the_number_of_threads_changes_nothing():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(170, 1900)), random.normal(size=(1900, 210))
    np.testing.assert_array_equal(products(a, b, 1), products(a, b, 6))


@pytest.mark.parametrize("name", MODELS)
def test_training_steps_are_close_to_float32s(name):
    graph = make_graph(MODELS[name])
    assert_close(
        *(train_briefly(b, graph, Shape(4, 3), Sgd(), 1.0) for b in (open_cpu("int8"), Backend())), 0.1
    )


def test_auto_keeps_int8_out_of_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "fastest_step_precision", lambda: "int8")
    project = Project(tmp_path)
    coarse, fine = (
        project.train(precision, f"precision={precision}", "train.lrate=0", "train.epochs=1")[0]
        for precision in ("auto", machine.fastest_precision())
    )
    assert coarse.val_ppl == fine.val_ppl and coarse.train_ppl != fine.train_ppl


@pytest.mark.parametrize("kind", ["lstm", "sigmoid"])
def test_a_model_scores_nearly_as_in_float32_and_is_normalised(tmp_path, kind):
    path, lines = save_tiny_model(tmp_path, kind, "stream"), ["the market fell", "the market rose", "a b c"]
    coarse, fine = (rnnlm.load(path, device="cpu", precision=precision) for precision in ("int8", "float32"))
    assert coarse.score(lines) != fine.score(lines) == pytest.approx(coarse.score(lines), rel=0.02)
    scorer = coarse.word_scorer(units=True)
    logprobs, _ = scorer.score_many([scorer.start()] * len(coarse.vocabulary), coarse.vocabulary.words)
    assert np.exp(logprobs).sum() == pytest.approx(1, abs=1e-5)


def test_a_run_continues_exactly(tmp_path):
    project = Project(tmp_path)
    for epochs in (1, 2):
        project.train("run", "precision=int8", f"train.epochs={epochs}")
    project.train("unbroken", "precision=int8", "train.epochs=2")
    project.assert_same_run("run", "unbroken")


def test_divergence_is_noticed(tmp_path):
    with pytest.raises(RnnlmError, match="diverged"):
        Project(tmp_path).train("run", "precision=int8", "model.cell=relu", "train.lrate=1e30")

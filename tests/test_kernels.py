"""Each tuned back end against the plain one, on odd sizes."""

import numpy as np
import pytest
from msgspec import convert
from networks import (
    MODELS,
    PRODUCT_SIZES,
    assert_close,
    every_product,
    make_batch,
    make_graph,
    make_weights,
    train_briefly,
)

from rnnlm.backend import formula
from rnnlm.backend.cpu.backend import CpuBackend
from rnnlm.backend.plain import Backend, Rows, Softmax
from rnnlm.config.schema import ModelSettings
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.model.graph import Graph, layer_configs
from rnnlm.model.layer import Lexicon, Shape
from rnnlm.training.optimizers import AdamW, Sgd

# A GPU keeps gate and logit gradients in bfloat16, where the plain path rounds them only within products.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}
each_precision = pytest.mark.parametrize("precision", TOLERANCES)


def both(open_tuned, precision, compute):
    """Record `compute(backend, random)` on each back end, run it, and return the arrays that it names."""
    results = []
    for backend in (open_tuned(precision), Backend(precision)):
        with backend.record() as program:
            arrays = compute(backend, np.random.default_rng(0))
        program.run()
        results.append({name: backend.download(array) for name, array in arrays.items()})
    return results


@each_precision
@pytest.mark.parametrize("name", MODELS)
def test_training_steps(open_tuned, name, precision):
    graph, shape = make_graph(MODELS[name]), Shape(4, 3)
    tuned, plain = (
        train_briefly(b, graph, shape, Sgd(), 1.0) for b in (open_tuned(precision), Backend(precision))
    )
    assert_close(tuned, plain, TOLERANCES[precision])


@each_precision
def test_the_sampled_softmax_in_chunks(open_tuned, precision):
    graph, shape, chunked = make_graph(MODELS["sampled-tied"]), Shape(4, 5), open_tuned(precision)
    chunked.chunk_rows = lambda columns, learning: 7
    tuned, whole = (train_briefly(b, graph, shape, Sgd(), 1.0) for b in (chunked, Backend(precision)))
    assert_close(tuned, whole, TOLERANCES[precision])


@pytest.mark.parametrize("words", [[4], [0, 2, 2, 3, 7, 7, 8], range(1, 1200, 2)])
def test_a_sample_that_is_the_target_is_ruled_out(open_tuned, words):
    words, targets = np.array(words)[:, None], np.array([*range(10), 601, 1199, 1200])[:, None]
    backend = open_tuned("float32")
    logits = backend.array(np.ones((len(targets), len(words) + 1)))
    with backend.record() as program:
        backend.rule_out(logits[:, :-1], backend.array(words, np.uint32), backend.array(targets, np.uint32))
    program.run()
    expected = np.pad(np.where(targets == words.T, 0, np.e), ((0, 0), (0, 1)), constant_values=np.e)
    np.testing.assert_allclose(np.exp(backend.download(logits)), expected, rtol=1e-6)


@each_precision
@pytest.mark.parametrize("rows_in_a_chunk", [7, 100])
def test_a_class_outputs_logits_share_their_room(open_tuned, rows_in_a_chunk, precision):
    # The widest classes are a little narrower than a padded row, and start at odd columns.
    starts = np.cumsum([0, 1, 2, 31, 31, 3, 30, 31, 31, 9])
    settings = convert(MODELS["tanh"], ModelSettings)
    graph, shape = Graph(layer_configs(settings), Lexicon(np.ones(starts[-1]), starts)), Shape(8, 5)
    backend = open_tuned(precision)
    backend.chunk_rows = lambda columns, learning: rows_in_a_chunk
    tuned, plain = (train_briefly(b, graph, shape, Sgd(), 1.0) for b in (backend, Backend(precision)))
    assert_close(tuned, plain, TOLERANCES[precision])


@pytest.mark.parametrize("precomputed", [False, True])
@pytest.mark.parametrize("model", [MODELS["lstm"], MODELS["gru"], MODELS["lstm"] | {"proj_size": 4}])
def test_multiplying_the_input_step_by_step_changes_nothing(model, precomputed):
    graph, shape, results = make_graph(model), Shape(5, 11), []
    for sequences_for_a_thread in (2, 1000):
        backend = CpuBackend("float32", threads=3)
        backend.sequences_for_a_thread = sequences_for_a_thread
        evaluator = Evaluator(graph, make_weights(backend, graph), shape, precompute_inputs=precomputed)
        results.append({seed: evaluator.logprobs(make_batch(shape, 23, seed)) for seed in range(2)})
    assert_close(*results, 0)


@pytest.mark.parametrize("optimizer", [Sgd(0.9, 0.01), AdamW(weight_decay=0.1)])
def test_optimizers(open_tuned, optimizer):
    graph, shape = make_graph(MODELS["lstm"]), Shape(4, 3)
    tuned, plain = (
        train_briefly(b, graph, shape, optimizer, 0.01) for b in (open_tuned("float32"), Backend())
    )
    assert_close(tuned, plain, 1e-3)


@each_precision
@pytest.mark.parametrize("shape", [Shape(1, 1), Shape(3, 11)])
@pytest.mark.parametrize("hidden", [1, 37])
def test_evaluation_in_chunks(open_tuned, hidden, shape, precision):
    graph, results = make_graph(MODELS["tanh"] | {"cell": "lstm", "hidden": [hidden]}, words=101), []
    for backend in (open_tuned(precision), Backend(precision)):
        backend.logits_per_chunk = 1000
        evaluator = Evaluator(graph, make_weights(backend, graph), shape, precompute_inputs=hidden > 1)
        results.append({seed: evaluator.logprobs(make_batch(shape, 101, seed)) for seed in range(2)})
    assert_close(*results, TOLERANCES[precision] / 10)


@each_precision
@pytest.mark.parametrize("sizes", PRODUCT_SIZES)
def test_products(open_tuned, sizes, precision):
    rows, depth, columns = sizes

    def compute(backend, random):
        return every_product(backend, random.normal(size=(rows, depth)), random.normal(size=(depth, columns)))

    assert_close(*both(open_tuned, precision, compute), 1e-5)


@pytest.mark.parametrize("rows", [7, 11, 12, 13, 400])
def test_products_whose_threads_share_a_large_operand(rows):
    def compute(backend, random):
        return every_product(backend, random.normal(size=(rows, 1100)), random.normal(size=(1100, 131)))

    assert_close(*both(lambda precision: CpuBackend(precision, threads=2), "float32", compute), 1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (70, 37), (2, 2051), (1100, 3)])
def test_sums_gather_and_scatter(open_tuned, shape):
    def compute(backend, random):
        x = backend.array(random.normal(size=shape) + 1)
        ids = backend.array(random.integers(5, size=(shape[0], 1)), np.uint32)
        shapes = {
            "down": (1, shape[1]),
            "across": (shape[0], 1),
            "set": (6, shape[1]),
            "added": (6, shape[1]),
            "taken": shape,
        }
        out = {name: backend.array(random.normal(size=size)) for name, size in shapes.items()}
        backend.sum(formula.same, 0, out["down"], x, accumulate=True)
        backend.sum(formula.square, 1, out["across"], x)
        backend.scatter(out["set"], ids, x)
        backend.scatter(out["added"], ids, x, accumulate=True)
        backend.gather(out["taken"], out["set"], ids)
        return out

    assert_close(*both(open_tuned, "float32", compute), 1e-5)


@pytest.mark.parametrize(("steps", "sequences", "columns"), [(1, 1, 1), (6, 1, 5), (5, 7, 37)])
def test_a_scan_and_its_adjoint(open_tuned, steps, sequences, columns):
    x, y, factors = np.random.default_rng(0).normal(size=(3, steps * sequences, columns))

    def compute(backend, random):
        sums = {False: backend.array(x), True: backend.array(y)}
        for reverse in sums:
            backend.scan(sums[reverse], backend.array(factors), sequences, reverse)
        return sums

    tuned, plain = both(open_tuned, "float32", compute)
    assert_close(tuned, plain, 1e-6)
    assert np.sum(plain[False] * y) == pytest.approx(np.sum(x * plain[True]), rel=1e-4)
    carried = x[sequences:] + factors[sequences:] * plain[False][:-sequences]
    np.testing.assert_allclose(plain[False][sequences:], carried, atol=1e-5)


def moved(x, step, rate):
    return x - rate * step, x - rate * step, x


@pytest.mark.parametrize("count", [0, 1, 29, 40])
@pytest.mark.parametrize("columns", [1, 37])
def test_only_the_counted_rows_are_touched(open_tuned, columns, count):
    random = np.random.default_rng(0)
    start, steps = (random.integers(-9, 9, (rows, columns)).astype(np.float32) for rows in (100, 40))
    order = random.permutation(100)[:40]
    used, expected, seen = order[:count], start.copy(), np.zeros_like(steps)
    expected[used] -= 0.5 * steps[:count]
    seen[:count] = start[used]
    for backend in (open_tuned("bfloat16"), Backend()):
        table, operand = backend.array(start), backend.zeros(100, columns, backend.operand_type)
        ids, counted = backend.array(order[:, None], np.uint32), backend.zeros(1, 1, np.uint32)
        old, squares, widened = backend.zeros(40, columns), backend.array(start[:1]), backend.array(start)
        with backend.record() as program:
            rows = Rows(table, ids, counted)
            outputs = [rows, Rows(operand, ids, counted), old]
            backend.map(moved, outputs, rows, backend.array(steps), backend.constant(0.5))
            backend.sum(formula.square, 0, squares, rows)
            backend.map(formula.same, Rows(widened, ids, counted), outputs[1])
        backend.upload(counted, count)
        program.run()
        for array, right in ((table, expected), (widened, expected), (old, seen)):
            np.testing.assert_array_equal(backend.download(array), right)
        np.testing.assert_array_equal(backend.download(squares)[0], (expected[used] ** 2).sum(0))


def mixed_kinds(n, x):
    where = formula.where
    reals = n * 0.5, 0.5 + n, n / 2, n * x, n, (n > 2.5) * x, where(n > -1, n, 0.5), where(x > 0, 1, 0) - 2
    return (
        *reals,
        where(n <= x, -np.inf, formula.sqrt(n)),
        where(n, formula.exp(x), n),
        n * 3 + (x > 0),
        x * x,
    )


def test_whole_numbers_and_reals_mix_as_in_numpy(open_tuned):
    def compute(backend, random):
        n, x = backend.array(np.arange(21)[None], np.uint32), backend.array(random.normal(size=(1, 21)) * 5)
        outputs = [backend.zeros(1, 21, np.uint32 if index >= 10 else None) for index in range(12)]
        backend.map(mixed_kinds, outputs, n, x)
        return dict(enumerate(outputs))

    tuned, plain = both(open_tuned, "float32", compute)
    for index in plain:
        np.testing.assert_allclose(tuned[index], plain[index], rtol=2e-6, err_msg=str(index))


@pytest.mark.parametrize("columns", [1, 2, 517, 10_001, 50_021])
def test_softmax(open_tuned, columns):
    def compute(backend, random):
        logits = backend.array(random.normal(size=(3, columns)) * [[1], [10], [300]])
        bias, weights = backend.array(random.normal(size=(1, columns))), backend.array(random.random((3, 1)))
        targets, logprob = (
            backend.array(np.array([[0], [columns - 1], [columns // 2]]), np.uint32),
            backend.zeros(3, 1),
        )
        backend.softmax(Softmax(logits, bias, targets, logprob, None, weights, logits))
        return {"logprob": logprob, "gradient": logits}

    tuned, plain = both(open_tuned, "float32", compute)
    for name in plain:
        np.testing.assert_allclose(tuned[name], plain[name], rtol=1e-4, atol=1e-6)


@each_precision
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 9, 1300), (101, 33, 1025), (3, 900, 600)])
def test_scoring_and_a_layers_gradients(open_tuned, sizes, precision):
    rows, depth, columns = sizes

    def compute(backend, random):
        x, weight, d_y = (
            backend.operand(backend.array(random.integers(-4, 5, shape) / 2))
            for shape in ((rows, depth), (columns, depth), (rows, columns))
        )
        bias, logprob = backend.array(random.normal(size=(1, columns))), backend.zeros(rows, 1)
        targets = backend.array(np.linspace(columns - 1, 0, rows)[:, None], np.uint32)
        backend.target_logprobs(logprob, x, backend.pack(weight.T), bias, targets)
        d_weight, d_bias = backend.array(np.ones((columns, depth))), backend.array(np.ones((1, columns)))
        for accumulate in (False, True):
            backend.linear_gradients(d_weight, d_bias, d_y, x, (accumulate, accumulate))
        return {"logprob": logprob, "d_weight": d_weight, "d_bias": d_bias}

    assert_close(*both(open_tuned, precision, compute), 1e-6)


@each_precision
@pytest.mark.parametrize("accumulate", [False, True])
def test_grouped_products(open_tuned, accumulate, precision):
    starts, classes = np.array([0, 1, 7, 9, 1110, 1113, 1120]), np.array([4, 3, 1, 4, 0, 1, 4])

    def compute(backend, random):
        ids = backend.array(classes[:, None], np.uint32)
        sort, unsort = backend.group_order(ids, 6)
        ranges = sort(backend.array(np.stack([starts[classes], starts[classes + 1]], axis=1), np.uint32))
        x, weight = (backend.operand(backend.array(random.normal(size=(n, 131)) / 4)) for n in (7, 1120))
        x, targets = sort(x), sort(backend.array(starts[classes + 1, None] - 1, np.uint32))
        bias, shares = backend.array(random.normal(size=(1, 1120))), backend.array(np.ones((7, 1)))
        logits = backend.zeros(7, 1120)
        gradient = logits if backend.operand_type == logits.dtype else backend.zeros(7, 1120, x.dtype)
        job = Softmax(logits, bias, targets, backend.zeros(7, 1), ranges, shares, gradient)
        results = [backend.array(np.full(a.shape, 0.01)) for a in (x, weight, bias)]
        backend.grouped_logits(logits, x, weight, ranges)
        backend.softmax(job)
        backend.logits_backward(job, x, weight, results, (accumulate, accumulate))
        return dict(enumerate([unsort(job.logprob), unsort(results[0]), *results[1:]]))

    assert_close(*both(open_tuned, precision, compute), TOLERANCES[precision] / 5)


def activations(x):
    return formula.tanh(x), formula.sigmoid(x)


def test_activations_are_accurate_everywhere(open_tuned):
    sizes = np.concatenate([[0, np.inf, np.nan], np.geomspace(1e-20, 1e20, 500), np.linspace(0, 100, 2000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)[None]
    backend = open_tuned("float32")
    outputs = [backend.zeros(*x.shape) for _ in range(2)]
    with backend.record() as program:
        backend.map(activations, outputs, backend.array(x))
    program.run()
    np.testing.assert_allclose(backend.download(outputs[0]), np.tanh(x.astype(float)), rtol=5e-7)
    np.testing.assert_allclose(
        backend.download(outputs[1]), formula.sigmoid(x.astype(float)), rtol=3e-6, atol=1e-15
    )


@each_precision
def test_divergence_shows_in_the_loss_and_does_not_hang(open_tuned, precision):
    changes = train_briefly(open_tuned(precision), make_graph(MODELS["lstm"]), Shape(4, 3), Sgd(), np.inf)
    assert np.isnan(changes["logprob"]).any()


def test_a_run_repeats_bit_for_bit(open_tuned):
    graph = make_graph(MODELS["lstm"])
    assert_close(
        *(train_briefly(open_tuned("bfloat16"), graph, Shape(4, 3), Sgd(), 1.0) for _ in range(2)), 0
    )

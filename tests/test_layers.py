"""The graph's checks, and what the random layers draw."""

import numpy as np
import pytest
from networks import MODELS, SMALL, layer, make_batch, make_graph, make_weights

from rnnlm.backend.plain import Backend
from rnnlm.errors import InputError
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.model import input_table
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network
from rnnlm.model.parameters import initial_values

EMBEDDING, OUTPUT = layer("e", "embedding", "words", size=4), layer("out", "softmax", "x")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "the last layer must be"),
        ([EMBEDDING], "the last layer must be"),
        ([EMBEDDING, EMBEDDING, OUTPUT], "'e' is already taken"),
        ([EMBEDDING, OUTPUT], "no layer 'x'"),
        ([EMBEDDING, layer("x", "lstm", "e"), OUTPUT], "needs 'size'"),
        ([EMBEDDING, layer("x", "lstm", "e", size=3, rate=0.5), OUTPUT], "takes no 'rate'"),
        ([EMBEDDING, layer("x", "lstm", "e", "e", size=3), OUTPUT], "cannot have 2 inputs"),
        ([layer("x", "lstm", "words", size=3), OUTPUT], "embedding layers read 'words'"),
        ([EMBEDDING, layer("x", "embedding", "words", size=3), OUTPUT], "'e' is not the input"),
        ([EMBEDDING, layer("x", "softmax", "e"), OUTPUT], "only the last layer"),
        ([EMBEDDING, layer("x", "add", "e", "y"), layer("y", "layer_norm", "x"), OUTPUT], "cycle"),
        (
            [EMBEDDING, layer("y", "linear", "e", size=5), layer("x", "add", "e", "y"), OUTPUT],
            "different sizes",
        ),
        ([EMBEDDING, layer("out", "softmax", "e", tied="other")], "name of one embedding"),
    ],
)
def test_a_bad_graph_is_refused(layers, message):
    with pytest.raises(InputError, match=message):
        make_graph({"layers": layers})


def test_a_looked_up_product_follows_the_weights():
    graph, shape = make_graph(MODELS["lstm"]), Shape(4, 3)
    weights, batch = make_weights(Backend("float64"), graph), make_batch(shape, 23)
    multiplying, looking_up = (
        Evaluator(graph, weights, shape, precompute_inputs=precompute_inputs)
        for precompute_inputs in (False, True)
    )
    products = [sum(x.name == "matmul" for x in each.program.launches) for each in (multiplying, looking_up)]
    assert products[1] == products[0] - 1
    for seed in range(2):
        weights.upload(initial_values(graph.tensors, seed))
        np.testing.assert_allclose(looking_up.logprobs(batch), multiplying.logprobs(batch), rtol=1e-12)


def test_a_full_table_of_products_makes_room_for_new_words(open_tuned, monkeypatch):
    graph, shape = make_graph(MODELS["lstm"], words=301), Shape(8, 9)
    monkeypatch.setattr(input_table, "LARGEST_TABLE", 80 * graph.tensors["rnn0.bias"].shape[0])
    weights = make_weights(open_tuned("float32"), graph)
    multiplying, looking_up = (
        Evaluator(graph, weights, shape, precompute_inputs=each) for each in (False, True)
    )
    assert [len(table.rows) for table in looking_up.network.context.input_tables] == [80]
    for seed in (0, 1, 1, 2, 0):
        batch = make_batch(shape, 301, seed)
        np.testing.assert_allclose(looking_up.logprobs(batch), multiplying.logprobs(batch), atol=1e-5)


def test_tensors_are_named_and_shaped_as_in_pytorch():
    shapes = {name: tensor.shape for name, tensor in make_graph(SMALL | {"tied": True}).tensors.items()}
    assert shapes == {
        "embedding.weight": (23, 7),
        "rnn0.weight_ih": (36, 7),
        "rnn0.weight_hh": (36, 9),
        "rnn0.bias": (36,),
        "projection.weight": (7, 9),
        "output.bias": (23,),
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_graph_is_rebuilt_from_its_configs(name):
    graph = make_graph(MODELS[name])
    assert Graph(graph.configs, graph.output.lexicon).configs == graph.configs


def forward(model, shape, phase=Phase.TRAIN, step=1):
    backend, graph = Backend(), make_graph(model)
    network = Network(graph, make_weights(backend, graph), phase, shape)
    with backend.record() as program:
        network.forward()
    network.load(make_batch(shape, 23))
    network.draw(seed=1, step=step)
    program.run()
    return network.context


def dropped(context, name):
    return context.values[name].reshape(context.shape.steps, context.shape.sequences, -1) == 0


def test_dropout_draws_independently_at_its_rate():
    model, shape = SMALL | {"embedding": 100, "hidden": [100], "dropout": 0.3}, Shape(20, 20)
    context = forward(model, shape)
    mask = dropped(context, "embedding_dropout")
    assert mask.mean() == pytest.approx(0.3, abs=0.01)
    others = [dropped(context, "rnn0_dropout"), dropped(forward(model, shape, step=2), "embedding_dropout")]
    for other in others + [np.roll(mask, 1, axis) for axis in range(3)]:
        assert (mask & other).mean() == pytest.approx(0.09, abs=0.01)
    kept = ~mask.reshape(400, 100)
    np.testing.assert_allclose(
        context.values["embedding_dropout"][kept], context.values["embedding"][kept] / 0.7, rtol=1e-6
    )


def test_a_worker_draws_its_own_sequences_of_the_whole_mask():
    model = SMALL | {"dropout": 0.5}
    whole, part = (
        dropped(forward(model, shape), "rnn0_dropout") for shape in (Shape(4, 5), Shape(4, 2, 3, 3))
    )
    np.testing.assert_array_equal(part, whole[:, 3:])


def test_locked_dropout_holds_over_time_and_word_dropout_over_a_word():
    context = forward(MODELS["awd"], Shape(30, 4))
    mask = dropped(context, "rnn1_dropout")
    assert mask.any() and (mask == mask[0]).all()
    lost = dropped(context, "embedding").all(axis=2).ravel()
    assert lost.any() and not set(context.words[lost, 0]) & set(context.words[~lost, 0])


@pytest.mark.parametrize("phase", [Phase.VALIDATION, Phase.TEST])
def test_dropout_hands_its_input_on_outside_training(phase):
    context = forward(MODELS["awd"], Shape(3, 2), phase)
    assert context.values["rnn0_dropout"] is context.values["rnn0"]
    assert context.values["embedding"].all()


def test_a_steps_samples_rise_and_do_not_depend_on_earlier_draws():
    def drawn(draws):
        output, fed = make_graph(MODELS["relu"], words=500).output, {"samples": np.zeros((11, 1))}
        for seed, step in draws:
            output.draw(fed | {"corrections": np.zeros((11, 1))}, seed, step)
        return fed["samples"][:, 0].tolist()

    alone = drawn([(1, 21)])
    assert alone == sorted(alone) != drawn([(1, 22)])
    assert alone == drawn([(1, step) for step in range(22)]) == drawn([(2, 21), (1, 21)])


@pytest.mark.parametrize("samples", [1, 5, 22, 23, 99])
def test_samples_estimate_the_normaliser_without_bias(samples):
    output = make_graph(SMALL | {"output": "sampled", "samples": samples}).output
    fed = {
        name: np.zeros(shape, dtype)
        for name, (shape, dtype) in output.fields(Phase.TRAIN, np.float64).items()
    }
    weight = np.zeros(23)
    for step in range(4000):
        output.draw(fed, 1, step)
        np.add.at(weight, fed["samples"][:, 0], np.exp(fed["corrections"][:, 0]) / 4000)
    np.testing.assert_array_less(abs(weight - 1), 1e-6 + 4 / np.sqrt(4000 * output.chances))

"""eval's dynamic evaluation, cache and temperature, and tuning them."""

import json
import math

import numpy as np
import pytest
from networks import MODELS
from tiny_models import ARPA, WORDS, run, save_tiny_model, tiny_model

import rnnlm
from rnnlm.evaluation import dynamic, scoring
from rnnlm.evaluation.cache import NeuralCache
from rnnlm.evaluation.evaluator import Scores
from rnnlm.evaluation.held_out import HeldOutText
from rnnlm.evaluation.perplexity import Passage
from rnnlm.evaluation.scoring import Combiner, NetworkScorer, Settings
from rnnlm.evaluation.tuning import minimise

REPETITIVE = ["the market fell"] * 25
ADAPTATIONS = {
    "dynamic": {"dynamic": rnnlm.Dynamic(window=3)},
    "given rate": {"dynamic": rnnlm.Dynamic(rate=0.05, window=4)},
    "cache": {"cache": rnnlm.Cache(size=7)},
    "all": {"dynamic": rnnlm.Dynamic(window=3), "cache": rnnlm.Cache(weight=0.4), "temperature": 1.3},
}


def load(directory, kind="lstm", mode="stream"):
    return rnnlm.load(save_tiny_model(directory, kind, mode), device="cpu")


def random_lines(count, seed=0):
    random = np.random.default_rng(seed)
    shares = random.dirichlet(np.ones(len(WORDS) - 2))
    return [" ".join(random.choice(WORDS[2:], random.integers(1, 9), p=shares)) for _ in range(count)]


def evaluate(*arguments):
    return [*map(json.loads, run("eval", "--json", *arguments).stdout.splitlines())]


@pytest.mark.parametrize("kind", MODELS)
def test_dynamic_evaluation_learns_and_leaves_the_model_alone(tmp_path, kind):
    model = load(tmp_path, kind)
    static = model.perplexity(REPETITIVE)
    adapted = model.perplexity(REPETITIVE, dynamic=rnnlm.Dynamic(rate=0.02, window=4))
    assert adapted.ppl < 0.7 * static.ppl
    assert model.perplexity(REPETITIVE, dynamic=rnnlm.Dynamic(rate=0.02, window=4)) == adapted
    assert model.perplexity(REPETITIVE * 10, dynamic=True).ppl < 0.9 * static.ppl
    assert model.perplexity(REPETITIVE) == static


def test_dynamic_evaluation_is_the_same_on_each_back_end(tmp_path, open_tuned):
    settings = {"dynamic": rnnlm.Dynamic(window=4), "cache": True}
    expected = load(tmp_path).perplexity(REPETITIVE[:4], **settings).logprob
    model = rnnlm.Model(tiny_model("lstm", "stream"), open_tuned("float32"))
    assert model.perplexity(REPETITIVE[:4], **settings).logprob == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("first_rate", [0.5, 1e30])
def test_by_default_a_ruinous_rate_costs_no_more_than_a_bit(tmp_path, monkeypatch, first_rate):
    monkeypatch.setattr(dynamic, "FIRST_RATE", first_rate)
    model, lines = load(tmp_path, "relu"), random_lines(30)
    static = model.perplexity(lines).logprob
    assert model.perplexity(lines, dynamic=rnnlm.Dynamic(rate=0.5)).logprob < static - 100
    assert model.perplexity(lines, dynamic=True).logprob > static - math.log(2) - 1e-3


def test_a_window_is_scored_before_it_is_learned_from(tmp_path):
    model, text = load(tmp_path), tmp_path / "text"
    text.write_text("the market fell\nzebra <unk> rose\nthe market\n")
    static = pytest.approx(model.perplexity(text).logprob)
    assert model.perplexity(text, dynamic=rnnlm.Dynamic(rate=1, window=11)).logprob == static
    assert model.perplexity(text, dynamic=rnnlm.Dynamic(rate=0, decay=0.5, window=3)).logprob == static
    first, second = evaluate("--model", tmp_path, "--dynamic", "--dynamic-window", 2, text, text)
    assert first == second
    assert first["logprob"] != static


@pytest.mark.parametrize("name", ADAPTATIONS)
@pytest.mark.parametrize("position", [0, 13, 14])
def test_no_word_is_seen_before_it_is_scored(tmp_path, monkeypatch, name, position):
    """Whatever word stands at a position, nothing before it changes, and the probabilities there sum to 1."""
    monkeypatch.setattr(dynamic, "FIRST_RATE", 0.05)
    model, settings = load(tmp_path), Settings(**ADAPTATIONS[name])
    text = HeldOutText(REPETITIVE[:5], model.saved, settings)
    (passage,) = text.passages(100)
    logprobs = []
    for word in range(len(WORDS)):
        changed = Passage(*np.array(passage))
        changed.targets[position] = changed.inputs[position + 1] = word
        network = NetworkScorer(model.members[0], model.vocabulary, text.file, settings)
        logprobs.append(Combiner(settings, None)([network(changed)]))
    assert np.ptp(logprobs, axis=0)[:position] == pytest.approx(0, abs=1e-6)
    assert np.exp(logprobs)[:, position].sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("size", [1, 40, 300, 1000])
def test_the_cache_follows_its_definition_across_passages(size):
    random = np.random.default_rng(0)
    words, states = random.integers(3, size=600, dtype=np.int32), random.normal(size=(600, 4))
    cache, found = NeuralCache(rnnlm.Cache(size=size, sharpness=5), 4), []
    for part in (slice(20), slice(20, 600)):
        scores = Scores(Passage(*[words[part]] * 4), 4)
        scores.features[:], scores.logprobs[:] = states[part], -1
        found += np.exp(cache(scores)).tolist()
    states /= np.linalg.norm(states, axis=1, keepdims=True)
    expected = [math.exp(-1)]
    for now in range(1, 600):
        past = slice(max(now - size, 0), now)
        votes = np.exp(5 * states[past] @ states[now])
        expected.append(votes[words[past] == words[now]].sum() / votes.sum())
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("mode", ["sentence", "stream"])
def test_passages_do_not_show_in_the_result(tmp_path, monkeypatch, mode):
    model, lines = load(tmp_path, mode=mode), random_lines(250)
    settings = {"cache": True, "dynamic": rnnlm.Dynamic(window=16 if mode == "stream" else 1)}
    whole = model.perplexity(lines, **settings)
    monkeypatch.setattr(scoring, "SHORT_PASSAGE_TOKENS", 1024)
    assert whole.tokens > 1024
    assert model.perplexity(lines, **settings).logprob == pytest.approx(whole.logprob, rel=1e-6)


@pytest.mark.parametrize("kind", ["lstm", "sampled-tied"])
def test_the_temperature_divides_the_logits(tmp_path, kind):
    model = load(tmp_path, kind)
    logprobs, state = model.start()
    expected = 0.0
    for word in [*model.encode("the market fell"), model.vocabulary.eos]:
        expected += logprobs[0, word] / 1.5 - np.logaddexp.reduce(logprobs[0] / 1.5)
        logprobs, state = model.step([word], state)
    assert model.perplexity(["the market fell"], temperature=1.5).logprob == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_a_huge_temperature_leaves_nothing_of_the_history(tmp_path, kind):
    model = load(tmp_path, kind)
    flat = [model.perplexity([line], temperature=1e9).logprob for line in ("a b the", "the b a")]
    assert flat[0] == pytest.approx(flat[1])


@pytest.mark.parametrize(
    ("options", "tuned"),
    [
        ("", "temperature"),
        ("--cache --cache-size 50 --temperature 1", "cache_sharpness cache_weight"),
        ("--dynamic --temperature 1", "dynamic_rate dynamic_decay dynamic_weight"),
        (
            "--dynamic --dynamic-rate 0.003 --cache --model other --arpa lm.arpa",
            "temperature dynamic_decay dynamic_weight cache_sharpness cache_size model_weights cache_weight "
            "arpa_weight",
        ),
    ],
)
def test_tuning_helps_and_reports_options_that_give_its_result(tmp_path, monkeypatch, options, tuned):
    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path, mode="stream")
    tiny_model("gru", "stream").save(tmp_path / "other")
    for name, content in {"valid": random_lines(60), "test": random_lines(30, 1), "lm.arpa": [ARPA]}.items():
        (tmp_path / name).write_text("\n".join(content), "utf-8")
    given = "--model", ".", *options.split()
    valid, test = evaluate(*given, "--tune", "valid", "valid", "test")
    assert [*valid["tuned"]] == tuned.split()
    assert valid["ppl"] < evaluate(*given, "valid")[0]["ppl"]
    chosen = [
        f"--{name.replace('_', '-')}={str(value).strip('[]')}" for name, value in valid["tuned"].items()
    ]
    assert evaluate(*given, *chosen, "test")[0]["logprob"] == test["logprob"]


@pytest.mark.parametrize(("best", "found"), [(0.02, 0.02), (30, 30), (1e4, 64)])
def test_the_search_finds_a_minimum_within_its_bounds(best, found):
    assert minimise(lambda value: math.log(value / best) ** 2, 1, 2, 1e-3, 100) == pytest.approx(found)


@pytest.mark.parametrize(
    "options",
    ["--temperature 0", "--temperature nan", "--cache --cache-weight 1", "--cache --cache-sharpness 99"],
)
def test_senseless_settings_are_refused(tmp_path, options):
    with pytest.raises(rnnlm.InputError, match=r"temperature|needs"):
        run("eval", "--model", tmp_path, *options.split(), "text")
    assert "--cache-size needs --cache" in run("eval", "--model", tmp_path, "--cache-size", 5, "text").stderr

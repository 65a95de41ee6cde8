import csv
import json
import math
import selectors
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import MODELS
from tiny_models import (
    ARPA,
    WORDS,
    on_cpu,
    reference_logprobs,
    run,
    save_tiny_model,
    slots_in_use,
    tiny_model,
    tiny_speller,
)

import rnnlm
from rnnlm.decoding import pool, scoring, trie
from rnnlm.model.file import SavedModel


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(path):
    return rnnlm.load(path, device="cpu")


def expected(model, sentences):
    return pytest.approx([reference_logprobs(model.saved, text).sum() for text in sentences], rel=1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_every_model_scores_as_the_oracle_does(tmp_path, kind):
    model = rnnlm.load(save_tiny_model(tmp_path, kind), device="cpu")
    sentences = ["the market fell", "the market", "", "a </s> b", "a", "the market rose " * 30]
    assert model.score(sentences) == expected(model, sentences)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(["a", "b", "a </s> a", "c " * 20]), max_size=6), max_size=12))
def test_a_score_does_not_depend_on_its_neighbours(model, phrases):
    sentences = [" ".join(words) for words in phrases]
    assert model.score(sentences) == expected(model, sentences)


@pytest.mark.parametrize("kind", ["lstm", "tanh"])
def test_more_branches_than_sequences_and_slots(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(pool, "SEQUENCES", (1, 4))
    monkeypatch.setattr(pool, "FIRST_CAPACITY", 4)
    monkeypatch.setattr(trie, "SENTENCES_AT_ONCE", 25)
    monkeypatch.setattr(trie, "STATES_AT_ONCE", 9)
    model = rnnlm.load(save_tiny_model(tmp_path, kind), device="cpu")
    random = np.random.default_rng(0)
    sentences = [" ".join(random.choice(["a", "b", "c"], random.integers(7))) for _ in range(80)]
    assert model.score(sentences) == expected(model, sentences)
    assert slots_in_use(model) == 0


def test_a_shared_prefix_is_computed_once(model, monkeypatch):
    computed, original = [], pool.StatePool.advance

    def counting(states, sources, units, into):
        computed.append(units.size)
        return original(states, sources, units, into)

    monkeypatch.setattr(pool.StatePool, "advance", counting)
    model.score(["a b " * 50 + last for last in ("a", "b", "c", "c")])
    assert sum(computed) == 100 + 3


def test_repeats_are_not_computed_again_and_memory_is_bounded(model, monkeypatch):
    monkeypatch.setattr(scoring, "REMEMBERED_TOKENS", 10)
    scorer = scoring.Scorer(model.interpolation(0, None, 0))
    scores = {scorer([["the", "market"], ["a"] * length])[0].logprob for length in range(10, 30)}
    assert len(scores) == 1
    (network,) = scorer._networks
    assert len(network._recent) + len(network._older) <= 4


def test_a_very_long_line_is_its_stream(model):
    line = "the market fell " * 3000
    assert model.score([line, "a"])[0] == pytest.approx(model.perplexity([line]).logprob, rel=1e-6)


def test_only_unknown_words_are_penalised(model):
    literal, unknown = model.score(["the <unk>", "the zebra"])
    assert unknown == pytest.approx(literal - 10)
    assert model.score(["the zebra"], unk_penalty=0) == pytest.approx([literal])


def test_scores_stay_finite_when_the_state_overflows(tmp_path, caplog):
    saved = SavedModel.read(save_tiny_model(tmp_path, {"cell": "relu", "embedding": 7, "hidden": [9]}))
    saved.tensors["rnn0.weight_hh"][...] = 5
    saved.save(tmp_path / "best.safetensors")
    model = rnnlm.load(tmp_path, device="cpu")
    exploded, short = model.score(["a b " * 100, "the"])
    assert math.isfinite(exploded)
    assert [short] == expected(model, ["the"])
    assert "overflowed" in caplog.text


def test_each_penalty_comes_off_before_mixing(model, tmp_path):
    (tmp_path / "lm.arpa").write_text(ARPA)
    # The network lacks zebra, and the n-gram model lacks rose.
    network = np.exp(reference_logprobs(model.saved, "the zebra rose") - [0, 3, 0, 0])
    ngram = 10.0 ** np.array([-0.1, -0.2 - 1.2, -2.0, -0.7]) * np.exp([0, 0, -3, 0])
    mixed = model.score(
        ["the zebra rose"], unk_penalty=3, arpa=rnnlm.ArpaModel(tmp_path / "lm.arpa"), arpa_weight=0.3
    )
    assert mixed == pytest.approx([np.log(0.7 * network + 0.3 * ngram).sum()], rel=1e-5)


def test_every_line_gets_one_score_in_order(path, model):
    text = "\ufeffthe market\r\n\r\n<s> cafe\u0301\u2028fell </s>\r</s>\nthe market"
    scores = [*map(float, run("score", "--model", path, stdin=text.encode()).stdout.splitlines())]
    assert scores == expected(model, ["the market", "", "café fell", "", "the market"])
    assert run("score", "--model", path, stdin="").stdout == ""


def test_formats(path, model):
    def score(*options):
        return run("score", "--model", path, *options, stdin="u-1 the café\nu-2\n").stdout

    first, second = model.score(["the café", ""])
    assert score("--ids") == f"u-1\t{first:.6f}\nu-2\t{second:.6f}\n"
    assert score("--format", "kaldi") == f"u-1\t{-first:.6f}\nu-2\t{-second:.6f}\n"
    assert score("--ids", "--format", "log10").split()[1] == f"{first / math.log(10):.6f}"
    assert json.loads(score("--ids", "--format", "json").splitlines()[0]) == {
        "id": "u-1",
        "logprob": pytest.approx(first),
        "units": ["the", "café", "</s>"],
        "logprobs": pytest.approx(reference_logprobs(model.saved, "the café"), rel=1e-5),
        "oov": [False, False, False],
    }


def test_a_weight_without_an_arpa_file_is_refused(path):
    result = run("score", "--model", path, "--arpa-weight", 0.3, stdin="a\n")
    assert result.exit_code == 2
    assert "--arpa-weight needs --arpa" in result.stderr


def test_a_program_that_writes_a_line_and_waits_is_answered(path, model):
    command = [sys.executable, "-m", "rnnlm", "score", "--device", "cpu", "--model", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        waiting = selectors.DefaultSelector()
        waiting.register(process.stdout, selectors.EVENT_READ)
        for line in ("a", "", "the market fell"):
            process.stdin.write(f"{line}\n".encode())
            assert waiting.select(timeout=300)
            assert [float(process.stdout.readline())] == expected(model, [line])
    assert process.returncode == 0


@pytest.mark.parametrize("kind", ["lstm", "tanh"])
def test_a_stream_carries_the_state_across_lines_and_groups(kind, monkeypatch):
    monkeypatch.setattr(trie, "STATES_AT_ONCE", 7)
    model, sentences = on_cpu(tiny_model(kind)), ["the market", "", "a b c " * 9, "the market"]
    groups = model.score_groups([sentences[:1], sentences[1:]], mode="stream")
    logprobs = np.concatenate([score.logprobs for scores in groups for score in scores])
    assert logprobs == pytest.approx(reference_logprobs(model.saved, *sentences), rel=1e-5)


def test_several_models_mix_word_by_word(path, model, tmp_path):
    other = tiny_model("gru", words=[*WORDS[:2], "zebra", *WORDS[:2:-1]])
    other.save(tmp_path / "best.safetensors")
    first = np.exp(reference_logprobs(model.saved, "the zebra") - [0, 10, 0])
    second = np.exp(reference_logprobs(other, "the zebra") - [10, 0, 0])
    both = "--model", path, "--model", tmp_path
    for options, share in ([], 0.5), (["--model-weights", "7,3"], 0.7), (["--model-weights", "0,1"], 0):
        result = run("score", *both, *options, stdin="the zebra\n")
        assert float(result.stdout) == pytest.approx(
            np.log(share * first + (1 - share) * second).sum(), rel=1e-5
        )
    for weights in ("1", "1,-1", "0,0", "1,nan"):
        with pytest.raises(rnnlm.InputError, match="weight"):
            run("score", *both, "--model-weights", weights)
    with pytest.raises(rnnlm.InputError, match=r"same data\.unit"):
        on_cpu(other, tiny_speller("char"))
    with pytest.raises(rnnlm.InputError, match="marker to one"):
        on_cpu(other, tiny_model(words=[*WORDS, "<eos>"]))
    assert "sample takes one --model" in run("sample", *both).stderr


@pytest.mark.parametrize("unit", ["word", "char", "sentencepiece", "byte"])
def test_a_table_has_each_words_surprisal(tmp_path, unit):
    saved = tiny_model() if unit == "word" else tiny_speller(unit)
    saved.save(tmp_path / "best.safetensors")
    table = run("score", "--model", tmp_path, "--format", "table", stdin='the "zebra\n\nmarket\n').stdout
    rows = [*csv.DictReader(table.splitlines(), delimiter="\t")]
    assert [row["word"] for row in rows] == ["the", '"zebra', "</s>", "</s>", "market", "</s>"]
    assert "".join(row["line"] for row in rows) == "111233"
    assert "".join(row["oov"] for row in rows) == ("000000" if unit == "byte" else "010000")
    bits, first = reference_logprobs(saved, 'the "zebra') / -math.log(2), len(saved.vocabulary.units(["the"]))
    wanted = [bits[:first].sum(), bits[first:-1].sum(), bits[-1]]
    assert [float(row["surprisal"]) for row in rows[:3]] == pytest.approx(wanted, rel=1e-5)


def test_json_marks_unknown_words_and_echoes_markers(path):
    fields = json.loads(run("score", "--model", path, "--format", "json", stdin="<S> <UNK> yak <eos>").stdout)
    assert (fields["units"], fields["oov"]) == (["<UNK>", "yak", "</s>"], [False, True, False])


def test_a_class_output_scores_many_sentences_as_it_does_a_few(tmp_path):
    path = save_tiny_model(tmp_path, MODELS["lstm"] | {"output": "class"}, "sentence")
    model, other = (rnnlm.load(path, device="cpu", precision="float32") for _ in range(2))
    lines = [" ".join(line) for line in np.random.default_rng(0).choice(WORDS[2:], (700, 14))]
    few_at_once = [score for first in range(0, 700, 10) for score in model.score(lines[first : first + 10])]
    assert other.score(lines) == pytest.approx(few_at_once, rel=1e-6)

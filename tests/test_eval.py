import json
import math
import sys

import numpy as np
import pytest
from tiny_models import ARPA, WORDS, reference_logprobs, run, save_tiny_model, tiny_model

import rnnlm
from rnnlm.cli import main
from rnnlm.corpus.units import SPACE, Pieces, train_sentencepiece
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.evaluation import prefixes, scoring, static
from rnnlm.evaluation.mixing import best_weight
from rnnlm.model.file import SavedModel, build_graph

LINES = ["the market fell", "zebra <unk> rose", "the market"]
OOV_POSITION = 4


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n\n".join(LINES) + "\n")
    return path


@pytest.fixture
def arpa(tmp_path):
    path = tmp_path / "lm.arpa"
    path.write_text(ARPA)
    return path


def evaluate(*arguments, stdin=None):
    return [*map(json.loads, run("eval", "--json", *arguments, stdin=stdin).stdout.splitlines())]


def reference(saved, mode):
    streams = [LINES] if mode == "stream" else [[line] for line in LINES]
    return np.concatenate([reference_logprobs(saved, *stream) for stream in streams])


@pytest.mark.parametrize(("mode", "other"), [("sentence", "stream"), ("stream", "sentence")])
def test_counts_and_perplexity_in_each_mode(tmp_path, text, mode, other):
    saved = rnnlm.load(save_tiny_model(tmp_path, mode=mode), device="cpu").saved
    logprobs = reference(saved, mode)
    assert evaluate("--model", tmp_path, text) == [
        {
            "file": str(text),
            "sentences": 3,
            "words": 8,
            "oovs": 1,
            "tokens": 11,
            "logprob": pytest.approx(logprobs.sum()),
            "ppl": pytest.approx(math.exp(-logprobs.mean())),
            "ppl_known": pytest.approx(math.exp(-np.delete(logprobs, OOV_POSITION).mean())),
        }
    ]
    (changed,) = evaluate("--model", tmp_path, "--mode", other, text)
    assert changed["logprob"] == pytest.approx(reference(saved, other).sum())


@pytest.mark.parametrize("kind", ["lstm", "gru", "sigmoid", "graph"])
@pytest.mark.parametrize("forgets", [True, False])
def test_a_long_stream_scores_as_one_sequence_would(tmp_path, monkeypatch, caplog, kind, forgets):
    monkeypatch.setattr(static, "SHORTEST_JOINED_SEQUENCE", 768)
    monkeypatch.setattr(static, "LONGEST_OVERRUN", 700)
    monkeypatch.setattr(scoring, "PASSAGE_TOKENS", 3072)
    caplog.set_level("INFO")
    saved = tiny_model(kind, "stream")
    if not forgets and kind != "sigmoid":
        bias = next(
            x for name, x in saved.tensors.items() if name.startswith("rnn") and name.endswith("bias")
        )
        bias.reshape(-1, 9 if kind != "graph" else 6)[1, 0] = 40  # one unit's forget or update gate
    saved.save(tmp_path / "best.safetensors")
    random = np.random.default_rng(0)
    lines = [" ".join(random.choice([*WORDS[2:], "zebra"], random.integers(1, 9))) for _ in range(801)]
    result, logprobs = rnnlm.load(tmp_path, device="cpu").perplexity(lines), reference_logprobs(saved, *lines)
    known = np.array([word != "zebra" for line in lines for word in (*line.split(), "</s>")])
    assert result.logprob == pytest.approx(logprobs.sum(), rel=3e-7)
    assert result.ppl_known == pytest.approx(math.exp(-logprobs[known].mean()), rel=1e-6)
    # A GRU's unit that never forgets never leaves zero.
    assert ("remembers" in caplog.text) == (not forgets and kind in ("lstm", "graph"))


@pytest.mark.parametrize("fewest_words", [0, 1000])
@pytest.mark.parametrize("kind", ["lstm", "sampled-tied", "sigmoid"])
def test_sentences_score_as_each_would_alone(tmp_path, monkeypatch, kind, fewest_words):
    monkeypatch.setattr(prefixes, "FEWEST_WORDS", fewest_words)
    monkeypatch.setattr(static, "BATCH_TOKENS", 256)
    monkeypatch.setattr(scoring, "PASSAGE_TOKENS", 500)
    model, random = rnnlm.load(save_tiny_model(tmp_path, kind), device="cpu"), np.random.default_rng(0)
    lines = [" ".join(random.choice(["a", "b", "zebra"], random.integers(1, 12))) for _ in range(150)]
    logprobs = np.concatenate([reference_logprobs(model.saved, line) for line in lines])
    known = np.array([word != "zebra" for line in lines for word in (*line.split(), "</s>")])
    result = model.perplexity(lines)
    assert result.logprob == pytest.approx(logprobs.sum(), rel=3e-7)
    assert result.ppl_known == pytest.approx(math.exp(-logprobs[known].mean()), rel=1e-6)


def test_plain_output_and_config(tmp_path, text):
    model = rnnlm.load(save_tiny_model(tmp_path, blank_lines="keep"), device="cpu")
    config = tmp_path / "run.toml"
    config.write_text('out = "."\n[data]\ntrain = "x"\nvalid = "y"\ntest = "text.txt"\n')
    result = run("eval", "--config", config)
    assert result.stdout == f"{text}\t{model.perplexity(text).ppl:f}\n"
    assert "13 tokens" in result.stderr
    assert run("eval", "--model", tmp_path).exit_code == 2


def test_an_empty_or_missing_text_is_named(tmp_path):
    model = rnnlm.load(save_tiny_model(tmp_path), device="cpu")
    (tmp_path / "empty.txt").write_text("\n<s> </s>\n")
    for name in ("empty.txt", "missing.txt"):
        with pytest.raises(rnnlm.InputError, match=name):
            model.perplexity(tmp_path / name)


@pytest.mark.parametrize("mode", ["sentence", "stream"])
def test_mixing_is_word_by_word_with_no_penalty(tmp_path, text, arpa, mode):
    saved = rnnlm.load(save_tiny_model(tmp_path, mode=mode), device="cpu").saved
    ngram = rnnlm.ArpaModel(arpa).score([line.split() for line in LINES]).logprobs
    mixed = np.log(0.75 * np.exp(reference(saved, mode)) + 0.25 * np.exp(ngram))
    options = "--model", tmp_path, "--arpa", arpa, "--arpa-weight", 0.25
    for result in evaluate(*options, text, "-", stdin=text.read_text()):
        assert result["logprob"] == pytest.approx(mixed.sum())
        assert result["ppl_known"] == pytest.approx(math.exp(-np.delete(mixed, OOV_POSITION).mean()))


def test_the_tuned_weight_is_the_best(tmp_path, text, arpa):
    model = rnnlm.load(save_tiny_model(tmp_path), device="cpu")
    (tuned,) = evaluate("--model", tmp_path, "--arpa", arpa, "--tune-arpa", text)
    ngram = rnnlm.ArpaModel(arpa)
    for weight in (0, 0.25, 0.5, 0.75, 0.9, 1):
        assert tuned["ppl"] <= model.perplexity(text, arpa=ngram, arpa_weight=weight).ppl + 1e-6
    assert best_weight(np.array([0.0, -900, -900, -900]), np.array([-900.0, 0, 0, 0])) == 0.75


def test_characters_report_figures_per_word_and_character(tmp_path, arpa):
    save_tiny_model(tmp_path, words=["</s>", "<unk>", SPACE, "a", "b"], unit="char")
    (result,) = evaluate("--model", tmp_path, "-", stdin="ab  ba\nb\n")
    assert (result["words"], result["tokens"]) == (3, 8)
    assert result["ppl_word"] == pytest.approx(math.exp(-result["logprob"] / 5))
    assert result["bits_per_character"] == pytest.approx(math.log2(result["ppl"]))
    with pytest.raises(rnnlm.InputError, match="same units"):
        run("eval", "--model", tmp_path, "--arpa", arpa, "-", stdin="ab\n")


def test_pieces_travel_in_the_model_file(tmp_path, text):
    pieces = train_sentencepiece([text], 30)
    words = ["</s>", "<unk>", *Pieces(pieces).inventory()]
    save_tiny_model(tmp_path, words=words, unit="sentencepiece", sentencepiece_model=pieces)
    model = rnnlm.load(tmp_path, device="cpu")
    result = model.perplexity(["the market fell"])
    assert result.tokens > 4
    assert [result.logprob] == pytest.approx(model.score(["the market fell"]))
    assert result.ppl_word == pytest.approx(math.exp(-result.logprob / 4))
    assert result.bits_per_character == pytest.approx(-result.logprob / math.log(2) / 16)
    assert all(line.startswith("the market") for line in model.sample(5, prompt="the market", seed=0))


def test_a_huge_line_fills_the_batch_and_still_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setattr(static, "SHORTEST_JOINED_SEQUENCE", 768)
    monkeypatch.setattr(static, "LONGEST_OVERRUN", 700)
    monkeypatch.setattr(scoring, "PASSAGE_TOKENS", 3072)
    model = rnnlm.load(save_tiny_model(tmp_path), device="cpu")
    lines = ["a b", " ".join(np.random.default_rng(0).choice(WORDS[2:], 4200)), "the market"]
    expected = sum(reference_logprobs(model.saved, line).sum() for line in lines)
    assert model.perplexity(lines).logprob == pytest.approx(expected, rel=3e-7)


@pytest.mark.parametrize("precision", ["bfloat16", "int16"])
def test_16_bit_streams_are_joined_to_within_their_rounding(tmp_path, monkeypatch, caplog, precision):
    caplog.set_level("INFO")
    model = rnnlm.load(save_tiny_model(tmp_path, mode="stream"), device="cpu", precision=precision)
    lines = [" ".join(words) for words in np.random.default_rng(0).choice(WORDS[2:], (700, 5))]
    alone = model.perplexity(lines).logprob
    monkeypatch.setattr(static, "SHORTEST_JOINED_SEQUENCE", 1000)
    monkeypatch.setattr(static, "LONGEST_OVERRUN", 700)
    assert model.perplexity(lines).logprob == pytest.approx(alone, rel=1e-5)
    assert "remembers" not in caplog.text


def test_models_mix_word_by_word_whatever_their_ids(tmp_path, text):
    first, second = tiny_model(), tiny_model("gru", words=WORDS[::-1])
    first.save(tmp_path / "first")
    second.save(tmp_path / "second")
    models = "--model", tmp_path / "first", "--model", tmp_path / "second"
    each = np.exp([reference(first, "sentence"), reference(second, "sentence")])
    assert evaluate(*models, text)[0]["logprob"] == pytest.approx(np.log(each.mean(axis=0)).sum())
    (weighted,) = evaluate(*models, "--model-weights", "3,1", text)
    assert weighted["logprob"] == pytest.approx(np.log([0.75, 0.25] @ each).sum())
    (tuned,) = evaluate(*models, "--temperature", 1, "--tune", text)
    best = max(np.log([share, 1 - share] @ each).sum() for share in np.linspace(0, 1, 101))
    assert tuned["logprob"] == pytest.approx(best, abs=1e-3)
    tiny_model(words=[*WORDS[:-1], "other"]).save(tmp_path / "second")
    with pytest.raises(rnnlm.InputError, match="different vocabularies"):
        evaluate(*models, text)


def test_ids_and_other_tools_markers_are_not_words(tmp_path, text, arpa):
    save_tiny_model(tmp_path)
    marked = "u1 <S> the market fell </S>\nu2 zebra <UNK> rose <eos>\nu3 !SENT_START the market !SENT_END\n"
    for options in (("--model", tmp_path), ("--model", tmp_path, "--arpa", arpa)):
        (expected,) = evaluate(*options, text)
        assert evaluate(*options, "--ids", "-", stdin=marked) == [expected | {"file": "-"}]


def test_bytes_give_bits_per_byte(tmp_path, arpa):
    vocabulary = Vocabulary.of_bytes()
    graph = build_graph(tiny_model().graph.configs, vocabulary)
    tensors = {name: np.zeros(tensor.shape, np.float32) for name, tensor in graph.tensors.items()}
    SavedModel(graph, vocabulary, "stream", "keep", tensors).save(tmp_path / "best.safetensors")
    (tmp_path / "text").write_bytes(b"  a\r\n\n\xff </s>")
    (result,) = evaluate("--model", tmp_path, tmp_path / "text")
    assert (result["tokens"], result["bits_per_character"]) == (12, pytest.approx(8))
    with pytest.raises(rnnlm.InputError, match="bytes"):
        evaluate("--model", tmp_path, "--arpa", arpa, tmp_path / "text")


def test_windows_gets_a_message(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="Linux and macOS"):
        main()

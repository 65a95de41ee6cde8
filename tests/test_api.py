import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from networks import MODELS
from tiny_models import (
    ARPA,
    on_cpu,
    reference_logprobs,
    save_tiny_model,
    slots_in_use,
    tiny_model,
    tiny_speller,
)

import rnnlm
from rnnlm.backend.plain import Backend
from rnnlm.decoding import pool

ROOT = Path(__file__).parents[1]


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from rnnlm.cli import group; group(['--help'], standalone_mode=False); "
        "assert not {'numpy', 'numba', 'matplotlib', 'msgspec'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_every_public_name_exists():
    assert all(callable(getattr(rnnlm, name)) for name in rnnlm.__all__)
    assert not hasattr(rnnlm, "Modle")


@pytest.mark.parametrize("kind", MODELS)
def test_steps_follow_reordered_hypotheses(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(pool, "SEQUENCES", (1, 4))
    model = rnnlm.load(save_tiny_model(tmp_path, kind), device="cpu")
    _, empty = model.start()
    _, state = model.step(model.encode("the a b"), empty[[0, 0, 0]])
    model.sample(3, seed=0, max_length=3)
    logprobs, _ = model.step(model.encode("c market fell b a"), state[[2, 0, 0, 1, 1]])
    assert np.exp(logprobs).sum(axis=1) == pytest.approx(1, rel=1e-5)
    expected = [
        reference_logprobs(model.saved, f"{start} rose")[2]
        for start in ("b c", "the market", "the fell", "a b", "a a")
    ]
    assert logprobs[:, model.encode("rose")[0]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2)])
def test_every_back_end_gives_the_same_answers(open_tuned, precision, tolerance):
    sentences = ["the market fell", "the market rose", "a b c a b"]

    def answers(backend):
        model = rnnlm.Model(tiny_model("gru"), backend)
        logprobs, _ = model.step([2, 3, 4], model.start()[1][[0, 0, 0]])
        dynamic = model.perplexity(sentences, dynamic=rnnlm.Dynamic(rate=0.02, window=4))
        scorer = model.word_scorer()
        model._pool._grow()
        chosen, _ = scorer.score_many([scorer.score(scorer.start(), "the")[1]] * 2, ["a", "b"])
        return [*model.score(sentences), *logprobs.flat, *chosen, dynamic.logprob]

    assert answers(open_tuned(precision)) == pytest.approx(answers(Backend(precision)), rel=tolerance)


def test_misuse_is_refused(tmp_path):
    model = rnnlm.load(save_tiny_model(tmp_path), device="cpu")
    _, state = model.start()
    for ids in ([1, 2], [-1], [len(model.vocabulary)], ["the"]):
        with pytest.raises(rnnlm.InputError):
            model.step(ids, state)
    with pytest.raises(TypeError, match="list"):
        model.score("the market")
    for groups in (["the cat"], "the cat", [b"the cat"]):
        with pytest.raises(TypeError, match="list"):
            next(model.score_groups(groups))
    with pytest.raises(rnnlm.InputError, match="another model"):
        rnnlm.load(tmp_path, device="cpu").step([2], state)
    scorer = model.word_scorer()
    with pytest.raises(rnnlm.InputError, match="one word for each"):
        scorer.score_many([scorer.start()] * 3, "the")
    with pytest.raises(rnnlm.InputError, match="another scorer"):
        scorer.score(model.word_scorer().start(), "the")
    with pytest.raises(rnnlm.InputError, match="no model"):
        rnnlm.load(tmp_path / "missing", device="cpu")


def test_an_empty_beam_steps_to_an_empty_beam():
    model = on_cpu(tiny_model())
    logprobs, state = model.step([], model.start()[1][[]])
    assert (logprobs.shape, len(state)) == ((0, len(model.vocabulary)), 0)


def test_threads_share_a_model():
    model = on_cpu(tiny_model())
    texts = [["the market " * count, "a b " * count + "c"] for count in range(1, 25)]

    def answers(sentences):
        sampled = model.sample(prompt=sentences[0], seed=1, max_length=9)
        return model.score(sentences), model.perplexity(sentences).logprob, sampled

    with ThreadPoolExecutor(4) as threads:
        together = [*threads.map(answers, texts)]
    for (scores, total, sampled), alone in zip(together, map(answers, texts), strict=True):
        assert [*scores, total] == pytest.approx([*alone[0], alone[1]], rel=1e-5)
        assert sampled == alone[2]


@pytest.mark.parametrize("kind", [*MODELS, "char", "sentencepiece", "byte", "mixed"])
def test_chosen_words_add_up_to_their_sentences(tmp_path, kind):
    options = {"unk_penalty": 3}
    if kind == "mixed":
        (tmp_path / "lm.arpa").write_text(ARPA)
        options |= {"arpa": rnnlm.ArpaModel(tmp_path / "lm.arpa"), "arpa_weight": 0.3}
        model = on_cpu(tiny_model(), tiny_model("tanh"), weights=[3, 1])
    else:
        model = on_cpu(tiny_model(kind) if kind in MODELS else tiny_speller(kind))
    sentences = ["the market fell", "the mark zebra", "a the <unk>", "the market rose"]
    scorer, totals = model.word_scorer(**options), np.zeros(4)
    histories = [scorer.start()] * 4
    for words in zip(
        *(f"{'<s>' * (kind != 'byte')} {sentence} </s>".split() for sentence in sentences), strict=True
    ):
        logprobs, histories = scorer.score_many(histories, words)
        totals += logprobs
    assert totals == pytest.approx(model.score(sentences, **options), rel=1e-5)

    first, history = scorer.score(histories[0], "a")
    second = model.score([sentences[0], "a"], mode="stream", **options)[1]
    assert first + scorer.score(history, "</s>")[0] == pytest.approx(second, rel=1e-5)
    del histories, history
    assert slots_in_use(model) == 0


def test_chosen_units():
    model = on_cpu(tiny_speller("char"))
    scorer, total = model.word_scorer(units=True), 0
    history = scorer.start()
    for unit in ("a", "<space>", "b", "</s>"):
        logprob, history = scorer.score(history, unit)
        total += logprob
    assert [total] == pytest.approx(model.score(["a b"]), rel=1e-5)


def test_the_documented_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.txt", "valid.txt", "test.txt"):
        Path(name).write_text("the market fell\nthe market rose\n" * 40)
    Path("small.toml").write_text(
        'device = "cpu"\n[data]\ntrain = "train.txt"\nvalid = "valid.txt"\n'
        "[model]\nembedding = 8\nhidden = [8]\n[train]\nbatch_size = 2\nbptt = 4\nlrate = 0.03\n"
    )
    for name in ("dev", "test"):
        Path(f"{name}.slf").write_text("N=2 L=2\nJ=0 S=0 E=1 W=zebra\nJ=1 S=0 E=1 W=the\n")
    Path("dev.ref").write_text("dev the\n")
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    model, (score, words) = names["model"], max(names["finished"])
    assert model.perplexity("valid.txt").ppl == pytest.approx(
        min(e.val_ppl for e in names["epochs"]), rel=0.02
    )
    assert names["result"].words == ["the"]
    assert model.vocabulary.decode(words) in ("the market fell", "the market rose")
    assert [score] == pytest.approx(model.score([model.vocabulary.decode(words)]), abs=1e-4)


def test_the_example_script_tunes_on_one_set_and_rescores_another(tmp_path):
    save_tiny_model(tmp_path)
    for name in ("dev", "test"):
        (tmp_path / f"{name} $set.nbest").write_text(f"{name}-1 the zebra\n{name}-2 the market\n")
        (tmp_path / f"{name} $set.cost").write_text(f"{name}-1 0\n{name}-2 100\n")
    (tmp_path / "dev $set.ref").write_text("dev the market\n")
    (tmp_path / "rnnlm").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m rnnlm "$@"\n')
    (tmp_path / "rnnlm").chmod(0o755)
    result = subprocess.run(
        [
            ROOT / "examples/rescore.sh",
            tmp_path,
            tmp_path / "dev $set",
            tmp_path / "test $set",
            "--device=cpu",
        ],
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "test the market\n"), result.stderr

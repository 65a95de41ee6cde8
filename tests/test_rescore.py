import functools
import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import run, save_tiny_model

import rnnlm
from rnnlm.decoding.word_errors import edit_distance

NBEST = "s-a-1 the market fell\ns-a-2 the market rose\nb-1 a b\nb-2\nb-3 a c\n"
COSTS = "b-3 1\ns-a-1 2\ns-a-2 1.5e0\nb-1 1\nb-2 3\n"
REFERENCES = "b a b c\ns-a the market rose\n"


@pytest.fixture
def rescore(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path)

    def rescore(options="", nbest=NBEST, costs=COSTS, ref=REFERENCES):
        for name, content in {"nbest": nbest, "costs": costs, "ref": ref}.items():
            (tmp_path / name).write_text(content)
        return run("rescore", "--model", ".", "nbest", *shlex.split(options))

    return rescore


@pytest.mark.parametrize(("cost", "lm", "penalty"), [(1, 1, 0), (0, 1, 0), (-2, 0.1, 0), (0.5, 2, -9)])
def test_the_lowest_weighted_sum_wins(rescore, cost, lm, penalty):
    sentences = ["the market fell", "the market rose", "a b", "", "a c"]
    logprobs = np.array(rnnlm.load(".", device="cpu").score(sentences))
    totals = (cost + 0.25) * np.array([2, 1.5, 1, 3, 1]) - lm * logprobs + penalty * np.array([3, 3, 2, 0, 2])
    result = rescore(f"--cost costs:{cost} --cost costs:0.25 --lm-weight {lm} --word-penalty {penalty}")
    expected = f"s-a {sentences[totals[:2].argmin()]}", f"b {sentences[2 + totals[2:].argmin()]}".strip()
    assert result.stdout.splitlines() == [*expected]


def test_ties_keep_the_first_passs_order_even_in_a_sorted_file(rescore):
    assert rescore(nbest="u-10 the yak\nv-1 a\nu-2 the zebra\n").stdout == "u the zebra\nv a\n"


def test_mikolovs_lists_repeat_the_id(rescore):
    result = rescore("--cost costs --lm-weight 0", nbest="1 a\n1 b\n2 c\n", costs="1 2\n2 0\n1 1\n")
    assert result.stdout == "1 b\n2 c\n"


def test_ids_are_never_merged_on_a_guess(rescore):
    once = "12-345-0000 a\n12-345-0001 b\n"
    with pytest.raises(rnnlm.InputError, match="--nbest-format"):
        rescore(nbest=once)
    assert rescore("--nbest-format mikolov", nbest=once).stdout == once
    assert rescore("--nbest-format kaldi --lm-weight 0", nbest=once).stdout == "12-345 a\n"
    assert rescore("--lm-weight 0", nbest="12-345-0000 a\n12-345-0000 c\n12-345-0001 b\n").stdout == once


def test_markers_are_neither_words_nor_errors(rescore):
    nbest = "u-1 a\nu-2 !SENT_START the <eos> <UNK> </S>\n"
    result = rescore(
        "--lm-weight 0 --word-penalty -1 --ref ref", nbest=nbest, ref="u <S> the <unk> !SENT_END\n"
    )
    assert result.stdout == "u the <eos> <UNK>\n"
    assert "rescored   WER 0.00% (0 errors in 2 words)" in result.stderr


def test_spare_references_are_counted_and_left_out(rescore, caplog):
    assert rescore("--ref ref", ref=REFERENCES + "c a a\n").stderr == rescore("--ref ref").stderr
    assert "scoring 2 of the 3 utterances" in caplog.text


def test_a_stream_carries_each_winner(rescore):
    model, hypotheses, winners = rnnlm.load(".", device="cpu"), ["a", "b", "c", "the", "fell", "$5"], []
    costs = [*model.score(hypotheses)]  # these cancel the scores from a fresh state
    for _ in range(4):
        totals = [
            cost - model.score([*winners, text], mode="stream")[-1]
            for text, cost in zip(hypotheses, costs, strict=True)
        ]
        winners.append(hypotheses[np.argmin(totals)] if winners else "fell")
    rows = [(f"u{u}-{n + 1}", text, costs[n]) for u in range(1, 4) for n, text in enumerate(hypotheses)]
    nbest = "u0-1 fell\n" + "".join(f"{id_} {text}\n" for id_, text, _ in rows)
    listed = "u0-1 0\n" + "".join(f"{id_} {cost}\n" for id_, _, cost in rows)
    assert rescore("--mode stream --cost costs", nbest, listed).stdout.split()[1::2] == winners


def test_error_rates(rescore):
    report = rescore("--cost costs --lm-weight 0 --word-penalty 2 --ref ref").stderr.splitlines()
    assert report == [
        "first pass WER 33.33% (2 errors in 6 words)",
        "rescored   WER 50.00% (3 errors in 6 words)",
        "oracle     WER 16.67% (1 errors in 6 words)",
    ]


def test_tuning_prints_options_that_repeat_its_result(rescore):
    tuned = rescore("--cost costs --lm-weight 50 --word-penalty 50 --ref ref --tune --save-weights w.toml")
    options, *report = tuned.stderr.splitlines()
    assert "rescored   WER 16.67%" in tuned.stderr
    again = rescore(options.removeprefix("tuned:") + " --ref ref")
    assert (again.stdout, again.stderr.splitlines()) == (tuned.stdout, report)
    assert rescore("--cost costs --weights w.toml").stdout == tuned.stdout
    assert rescore("--cost costs --weights w.toml --word-penalty 1e6").stdout.endswith("b\n")
    with pytest.raises(rnnlm.InputError, match="tuned with 1 --cost"):
        rescore("--weights w.toml")
    assert rescore("--tune").exit_code == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"costs": COSTS.replace("b-2", "c-2")},
            r"costs do not match nbest: it lacks 'b-2'; .* 'c-2' \(line 5\)",
        ),
        ({"costs": COSTS + "b-1 4\n"}, "costs, line 6: one line too many for b-1"),
        ({"costs": COSTS.replace("1.5e0", "1,5")}, "costs, line 3: .*'1,5'"),
        ({"costs": COSTS.replace("1.5e0", "nan")}, "costs, line 3"),
        ({"costs": COSTS.replace("1.5e0", "1 5")}, "costs, line 3"),
        ({"ref": "b a\n"}, "ref do not match nbest: it lacks 's-a'"),
        ({"ref": ""}, "ref is empty"),
        ({"ref": "b\ns-a\n"}, "ref holds no word"),
        ({"nbest": NBEST + "b-1 c\n"}, "nbest, line 6: b-1 comes twice"),
        ({"nbest": "the market\na b\n"}, "nbest, line 1: expected an id"),
        ({"nbest": "\n"}, "nbest is empty"),
    ],
)
def test_faults_are_named(rescore, files, message):
    with pytest.raises(rnnlm.InputError, match=message):
        rescore("--cost costs --ref ref", **files)


@functools.cache
def levenshtein(a, b):
    if not a or not b:
        return len(a + b)
    return min(
        levenshtein(a[1:], b) + 1, levenshtein(a, b[1:]) + 1, levenshtein(a[1:], b[1:]) + (a[0] != b[0])
    )


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text("abc", max_size=8), st.lists(st.text("abcd", max_size=8), min_size=1, max_size=4))
def test_edit_distances(reference, hypotheses):
    distances = [edit_distance([*reference], [*hypothesis]) for hypothesis in hypotheses]
    assert distances == [levenshtein(reference, hypothesis) for hypothesis in hypotheses]

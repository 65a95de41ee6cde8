import gzip
import math
import random

import numpy as np
import pytest

from rnnlm.corpus import text
from rnnlm.errors import InputError
from rnnlm.formats.arpa import ArpaModel

ARPA = """\\data\\
ngram 1=5
ngram 2=2

\\1-grams:
-99\t<s>\t-0.5
-1\t</s>
-2\t<unk>
-0.75\tcafé\t-0.25
-1.5\tb

\\2-grams:
-0.125\t<s> café
-0.375\tcafé b

\\end\\
"""
SENTENCES = [["café", "b"], [], ["café", "zebra", "<unk>"]]
LOG10S = [-0.125, -0.375, -1, -1.5, -0.125, -2.25, -2, -1]


@pytest.fixture
def load(tmp_path):
    def run(content):
        (tmp_path / "lm.arpa").write_bytes(content if isinstance(content, bytes) else content.encode())
        return ArpaModel(tmp_path / "lm.arpa")

    return run


def log10s(model, sentences):
    return model.score(sentences).logprobs / math.log(10)


@pytest.mark.parametrize("read_bytes", [7, 2**18])
@pytest.mark.parametrize(
    "content",
    [
        ARPA,
        gzip.compress(ARPA.encode(), mtime=0),
        "\ufeff" + ARPA.replace("\n", "\r\n"),
        ARPA.replace("\t", "  ").replace("\n", " \n "),
        ARPA.replace("\n\n", "\n").rstrip(),
        ARPA.replace("<unk>", "<UNK>").replace("-99", "0"),
        ARPA.replace("é", "e\u0301"),
        ARPA.replace("ngram 1=5", "ngram  1=   5"),
        ARPA.replace("-0.75", "-.75").replace("-1.5", "-15E-1").replace("-99", "-inf"),
        ARPA.replace("2=2", "2=2\nngram 3=0").replace("\\end", "\\3-grams:\n\\end"),
        ARPA.replace("1=5", "1=7").replace("-1\t", "-3\tno\u00a0break\n-3\t\\end\\\n-1\t"),
        "The model starts at the \\data\\ mark\n\\1-grams:\n\\end\\\n" + ARPA,
    ],
)
def test_awkward_files_score_alike(load, monkeypatch, content, read_bytes):
    monkeypatch.setattr(text, "_READ_BYTES", read_bytes)
    model = load(content)
    assert log10s(model, SENTENCES) == pytest.approx(LOG10S)
    assert np.flatnonzero(model.score(SENTENCES).unknown).tolist() == [5]


def test_only_unigrams_and_no_unk(load):
    model = load("\\data\\\nngram 1=3\n\\1-grams:\n0 <s> -5\n-1 </s>\n-2 a -5\n\\end\\\n")
    assert log10s(model, [["a", "zebra", "<s>", "a"]]) == pytest.approx([-2, -100, -100, -2, -1])
    assert len(log10s(model, [])) == 0


@pytest.mark.parametrize("read_bytes", [30, 2**18])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\data\\", "data", "not an ARPA file"),
        ("\\end\\", "", "cut short"),
        ("2=2", "2=3", "has 2 2-grams, but its header says 3"),
        ("ngram 2=2", "", "line 12: the header has no line"),
        ("ngram 2=2", "ngram two", "line 3"),
        ("-0.75", "-0,75", "line 9"),
        ("-0.25", "nan", "line 9"),
        ("café b", "café", "line 14: .*2 words"),
        ("</s>", "end", "no </s>"),
    ],
)
def test_mistakes_are_named(load, monkeypatch, old, new, message, read_bytes):
    monkeypatch.setattr(text, "_READ_BYTES", read_bytes)
    with pytest.raises(InputError, match=rf"lm\.arpa.*{message}"):
        load(ARPA.replace(old, new))


@pytest.mark.parametrize("order", [2, 3, 5])
def test_scores_follow_the_back_off_rule(load, order):
    rng = random.Random(order)
    words = ["a", "8letters", "8lettersX", "8letters" * 3 + "1", "8letters" * 3 + "2"]
    listed = ["<s>", "</s>", "<unk>", *words]
    grams = {(word,) for word in listed}
    grams |= {tuple(rng.choices(listed, k=n)) for n in range(2, order + 1) for _ in range(5**n)}
    entries = {gram: (-rng.randint(1, 99) / 32, rng.randint(-40, 9) / 32) for gram in sorted(grams)}
    sections = [
        [f"{p} {' '.join(gram)} {backoff}\n" for gram, (p, backoff) in entries.items() if len(gram) == n]
        for n in range(1, order + 1)
    ]
    header = "".join(f"ngram {n}={len(lines)}\n" for n, lines in enumerate(sections, 1))
    body = "".join(f"\\{n}-grams:\n{''.join(lines)}" for n, lines in enumerate(sections, 1))

    def expected(gram):
        if gram in entries:
            return entries[gram][0]
        return entries.get(gram[:-1], (0, 0))[1] + expected(gram[1:])

    sentences = [rng.choices([*words, "zebra"], k=rng.randint(0, 9)) for _ in range(100)]
    padded = [("<s>", *(word if word in words else "<unk>" for word in s), "</s>") for s in sentences]
    wanted = [expected(tokens[:end][-order:]) for tokens in padded for end in range(2, len(tokens) + 1)]
    assert log10s(load(f"\\data\\\n{header}{body}\\end\\\n"), sentences) == pytest.approx(wanted)


@pytest.mark.parametrize(
    "spellings", [("<S>", "</S>", "<Unk>"), ("!SENT_START", "!SENT_END", "<UNK>"), ("<s>", "<eos>", "<unk>")]
)
def test_other_tools_markers(load, spellings):
    bos, eos, unk = spellings
    model = load(ARPA.replace("<s>", bos).replace("</s>", eos).replace("<unk>", unk))
    assert model.score(SENTENCES).logprobs / math.log(10) == pytest.approx(LOG10S)


def test_eos_beside_the_usual_marker_is_a_word(load):
    model = load(ARPA.replace("b\n", "<eos>\n"))
    assert model.score([["café", "<eos>"]]).logprobs / math.log(10) == pytest.approx(LOG10S[:3])


@pytest.mark.parametrize(
    ("content", "kind"),
    [("iARPA\n\n" + ARPA, "iARPA"), ("qARPA 2 256 256\n" + ARPA, "qARPA"), (b"mmap lm http\0\xff", "KenLM")],
)
def test_files_that_only_look_like_arpa_are_named(load, content, kind):
    with pytest.raises(InputError, match=kind):
        load(content)

import math
import random
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from rnnlm.commands import data as data_command
from rnnlm.commands import vocab as vocab_command
from rnnlm.config import DataConfig
from rnnlm.corpus import cache, counting, training_text
from rnnlm.corpus.classes import classes_by_frequency
from rnnlm.corpus.training_text import TrainingCorpus, with_classes
from rnnlm.corpus.vocab import OOV, Vocabulary
from rnnlm.errors import InputError

TEXT = "a a a b\na b c\n\na b c d e\n"


@pytest.fixture
def build(tmp_path):
    """Keyword values that hold a line end are saved as files."""

    def run(text=TEXT, classes=None, **settings):
        (tmp_path / "text").write_text(text)
        for key, value in settings.items():
            if isinstance(value, str) and "\n" in value:
                (tmp_path / key).write_text(value)
                settings[key] = key
        data = DataConfig(dir=str(tmp_path), train="text", valid="text", **settings)
        vocabulary = TrainingCorpus(data, [[tmp_path / "text"]]).vocabulary()
        return with_classes(vocabulary, data, classes)[0] if classes else vocabulary

    return run


def counts_of(vocabulary):
    return list(zip(vocabulary.words, vocabulary.text_counts.tolist(), strict=True))


def classes_of(vocabulary):
    return [" ".join(part) for part in np.split(np.array(vocabulary.words), vocabulary.class_starts[1:-1])]


def run_vocab(*arguments):
    return CliRunner().invoke(vocab_command.command, list(map(str, arguments)), catch_exceptions=False)


def test_words_are_sorted_by_count(build):
    assert counts_of(build()) == [("a", 5), ("</s>", 3), ("b", 3), ("c", 2), ("d", 1), ("e", 1), ("<unk>", 0)]
    assert ("</s>", 4) in counts_of(build(blank_lines="keep"))


def test_cut_words_count_as_unk(build):
    assert counts_of(build(vocab_size=4)) == [("a", 5), ("<unk>", 4), ("</s>", 3), ("b", 3)]
    assert counts_of(build(min_count=3)) == counts_of(build(vocab_size=4))
    with pytest.raises(InputError, match="min_count"):
        build(min_count=99)


def test_rarest_words_lend_their_counts_to_unk(build):
    assert build().counts.tolist() == [5, 3, 3, 2, 0.5, 0.5, 1]
    assert build("a b <unk>\n").counts.tolist() == [1, 1, 1, 1]


def test_counts_are_cached_by_content(build, tmp_path, monkeypatch):
    monkeypatch.setenv("RNNLM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "CACHED_FROM_BYTES", 0)
    first = counts_of(build())
    assert counts_of(build(TEXT.replace("e", "f"))) != first
    assert counts_of(build(blank_lines="keep")) != first
    monkeypatch.delattr(counting, "read_sentence_parts")
    assert counts_of(build()) == first


def test_size_limit(build, monkeypatch):
    monkeypatch.setattr(training_text, "MAX_VOCABULARY", 5)
    with pytest.raises(InputError, match=r"data\.vocab_size"):
        build()


def test_encode_and_lookup(build):
    vocabulary = build()
    assert vocabulary.decode(vocabulary.encode(["b", "zebra"])) == "b <unk>"
    assert vocabulary.lookup(["<unk>", "zebra"]) == [vocabulary.unk, OOV]


@pytest.mark.parametrize(
    "listing",
    [
        "c\nz\na\n",
        "\ufeff<s>\r\nc \r\n\r\nz\r\na\r\nc\r\n",
        "c 2\nz 0\na\t1\n",
        "<eps> 0\nz 2\nc 1\na 3\n#0 4\n<s> 5\n<brk> 6\n",
        "     0\t1.23457e+06\tc\t1\n     1\t    5\tz\t1\n     2\t    4\ta\t2\n",
    ],
)
def test_given_vocabularies_keep_their_order(build, listing):
    vocabulary = build(vocab=listing)
    assert counts_of(vocabulary) == [("c", 2), ("z", 0), ("a", 5), ("</s>", 3), ("<unk>", 5)]
    assert vocabulary.counts.min() > 0


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("a\nb 3\n", "line 2: expected `word`"),
        ("a 1\nb c\n", "line 2: .*'c' is not a number"),
        ("\nthis is a text file\n", "line 2"),
        ("\n", "empty"),
        ("a,5\nb,3\n", "no word of"),
    ],
)
def test_bad_vocabularies(build, listing, message):
    with pytest.raises(InputError, match=message):
        build(vocab=listing)


def test_cntk_classes_lose_their_empty_class(build):
    vocabulary = build(classes=50, vocab="0 9 a 1\n1 5 </s> 2\n2 4 b 10\n3 1 <unk> 2\n")
    assert classes_of(vocabulary) == ["a", "</s> <unk>", "b"]


@pytest.mark.parametrize(
    "class_file",
    [
        "c 1\na 0\nb 1\n",
        "c,1\na,0\nb,1\n",
        '"c";1\n"a";0\n",";0\n"b";1\n',
        "1\n0\n1\n",
        "00\ta\t5\n01\tb\t3\n01\tc\t2\n",
        "0 1 a 0\n1 1 b 1\n2 1 c 1\n",
    ],
)
def test_class_files(build, class_file):
    vocabulary = build(classes=50, vocab="c\na\nb\n", class_file=class_file)
    assert classes_of(vocabulary) == ["a", "c b", "</s> <unk>"]
    assert vocabulary.text_counts.tolist() == [5, 2, 3, 3, 2]


def test_bad_class_files(build):
    with pytest.raises(InputError, match="expected `word class`"):
        build(classes=2, vocab="a\nb\n", class_file="a:1\nb:1\n")
    with pytest.raises(InputError, match="2 lines, but the vocabulary has 7"):
        build(classes=2, class_file="0\n1\n")
    with pytest.raises(InputError, match="gives a class to no word"):
        build(classes=2, class_file="0 a\n1 b\n")


@pytest.mark.parametrize("classes", [1, 7, 150, 200, 500])
def test_frequency_classes_follow_mikolov(classes):
    counts = np.array([100_000 // rank**2 + 1 for rank in range(1, 201)])
    expected, current, running = [], 0, 0.0
    used = min(classes, len(counts))
    for count in counts:
        expected.append(current)
        running += math.sqrt(count) / np.sqrt(counts).sum()
        current += running > (current + 1) / used and current < used - 1
    assert classes_by_frequency(counts, classes).tolist() == expected
    assert len(set(expected)) == used


def test_characters(build):
    vocabulary = build("né à\n", unit="char")
    assert vocabulary.units(["né", "à"]) == ["n", "é", "<space>", "à"]
    assert vocabulary.decode(vocabulary.encode(["à", "né"])) == "à né"


@pytest.mark.parametrize("unit", ["word", "char", "sentencepiece"])
def test_json_holds_everything(build, unit):
    vocabulary = build(classes=3, unit=unit)
    copy = Vocabulary.from_json(vocabulary.to_json())
    assert (counts_of(copy), classes_of(copy)) == (counts_of(vocabulary), classes_of(vocabulary))
    assert copy.decode(copy.encode(["c", "a"])) == "c a"
    assert copy.class_starts.dtype == np.int32


def test_released_json_loads():
    stored = (
        '{"version":1,"unit":"word","words":["a","</s>","<unk>"],"counts":[2,1,0],"class_starts":[0,1,3]}'
    )
    assert Vocabulary.from_json(stored).to_json() == stored
    for old, new in ('"version":1', '"version":3'), ("<unk>", "b"), ("[0,1,3]", "[0,0,3]"), ("}", ""):
        with pytest.raises(ValueError):
            Vocabulary.from_json(stored.replace(old, new))


def test_sentencepiece_from_the_command(build, tmp_path):
    rng = random.Random(0)
    words = [stem + ending for stem in ("walk", "talk", "jump", "ﬁx") for ending in ("", "s", "ed", "ing")]
    text = "".join(" ".join(rng.choices(words, k=8)) + "\n" for _ in range(100))
    trained = build(text, unit="sentencepiece", vocab_size=26)
    run_vocab(tmp_path / "text", "--unit", "sentencepiece", "--size", 26, "--out", tmp_path / "sp.model")
    brought = build(text, unit="sentencepiece", vocab="sp.model")
    assert brought.words == trained.words and len(brought) == 26
    assert brought.decode(brought.encode(["ﬁxings", "talk"])) == "ﬁxings talk"
    assert OOV in brought.lookup(brought.units(["wålk"]))
    with pytest.raises(InputError, match="too few"):
        build(text, unit="sentencepiece", vocab_size=5)
    with pytest.raises(InputError, match="not a SentencePiece"):
        build(text, unit="sentencepiece", vocab="text")


def test_command_output_reads_back(build, tmp_path):
    built = build(classes=3)
    text = tmp_path / "text"
    assert run_vocab(text, "--min-count", 3).stdout == "a 5\n<unk> 4\n</s> 3\nb 3\n"
    run_vocab(text, "--classes", 3, "--out", tmp_path / "cntk")
    assert (tmp_path / "cntk/cls2idx.txt").read_text().split() == list(map(str, built.class_starts[:-1]))
    assert classes_of(build(classes=9, vocab="cntk/vocab.txt")) == classes_of(built)
    assert classes_of(build(classes=9, class_file="cntk/word2cls.txt")) == classes_of(built)
    with pytest.raises(InputError, match="overwrite"):
        run_vocab(text, "--out", text)


def test_data_ptb(tmp_path, monkeypatch):
    def run():
        return CliRunner().invoke(data_command.command, ["ptb", str(tmp_path)], catch_exceptions=False)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="'ptb' extra"):
        patch.setitem(sys.modules, "treebank", None)
        run()
    assert run().exit_code == run().exit_code == 0
    assert len((tmp_path / "ptb.valid.txt").read_text().splitlines()) == 3370
    (tmp_path / "ptb.test.txt").write_text("mine")
    with pytest.raises(InputError, match=r"ptb\.test\.txt"):
        run()
    assert (tmp_path / "ptb.test.txt").read_text() == "mine"

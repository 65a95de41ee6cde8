"""From [data] to a run's text: globs, ids, weights, bytes, long lines and adapting."""

import gzip
import hashlib
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from corpora import SENTENCES, corpus_in, data_in, sentencepiece_model, units_of

from rnnlm.corpus import counting, layout
from rnnlm.corpus import text as text_module
from rnnlm.corpus.training_text import TrainingCorpus, open_held_out, require_known_words, with_classes
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError
from rnnlm.reader import Reader

KALDI = "spk1-utt1 {}\nspk1-utt2 {}\nspk2-utt1\nspk2-utt2 {}\n".format(*SENTENCES.splitlines())
MODES = ["sentence", "stream"]


def counts_of(vocabulary):
    return dict(zip(vocabulary.words, vocabulary.text_counts.tolist(), strict=True))


def one_pass(text, vocabulary, mode, number=0, start=0, sequences=4):
    """inputs, targets, keep and mask, each [step, sequence]"""
    seed = 1, number
    reader = Reader(
        text, vocabulary, mode=mode, sequences=sequences, window=8, shuffle_seed=seed, training_seed=seed
    )
    return np.concatenate(list(reader.batches(start)), axis=1)


def test_a_glob_takes_only_training_text(tmp_path):
    names = "a.txt more/b.txt valid.txt test.txt words.txt classes.txt job.toml run/vocab.txt"
    for name in f"{names} runs/old/vocab.txt runs/old/config.toml runs/old/metrics.jsonl".split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "link.txt").symlink_to("valid.txt")
    keys = {"valid": "valid.txt", "test": "./test.txt", "vocab": "words.txt", "class_file": "classes.txt"}
    assert corpus_in(tmp_path, "**/*", **keys).files == [tmp_path / "a.txt", tmp_path / "more/b.txt"]
    assert corpus_in(tmp_path, "valid.txt", **keys).files == [tmp_path / "valid.txt"]
    with pytest.raises(InputError, match="only files that are not for training"):
        corpus_in(tmp_path, "v*.txt", **keys)
    began_with = [hashlib.sha256(name).hexdigest() for name in (b"a.txt", b"test.txt")]
    continued = TrainingCorpus.of(data_in(tmp_path, "*.txt", **keys), tmp_path / "run", began_with)
    assert continued.files == [tmp_path / "a.txt", tmp_path / "test.txt"]


@pytest.mark.parametrize("unit", ["word", "char", "sentencepiece"])
def test_utterance_ids(tmp_path, unit):
    with pytest.raises(InputError, match=r"'spk1-utt1'.*data\.ids"):
        corpus_in(tmp_path, KALDI, unit=unit).vocabulary()
    plain = corpus_in(tmp_path, unit=unit).vocabulary()
    assert corpus_in(tmp_path, KALDI, unit=unit, ids=True).vocabulary().to_json() == plain.to_json()
    assert open_held_out(data_in(tmp_path, valid=KALDI, ids=True), "valid", plain).words == 17
    corpus = corpus_in(tmp_path, KALDI, unit=unit, ids=False)
    assert corpus.open(corpus.vocabulary()).words == 21


@pytest.mark.parametrize("text", ["1984 was a year\n", "1 a\n1 b\n", "1 a\nb 2\n", "1\n2\n3\n"])
def test_text_that_only_starts_with_numbers_has_no_ids(tmp_path, text):
    assert text.split()[0] in corpus_in(tmp_path, text).vocabulary().words


@pytest.mark.parametrize(
    ("unit", "valid", "refused"),
    [
        ("word", "THE CAT SAT a\n", True),
        ("word", "THE CAT a\n<unk> <unk>\n", False),
        ("char", "A B C\n", True),
        ("char", "The Cat\n", False),
        ("sentencepiece", "THE CAT\n", True),
    ],
)
def test_validation_words_must_be_known(tmp_path, unit, valid, refused):
    vocabulary, data = corpus_in(tmp_path, unit=unit).vocabulary(), data_in(tmp_path, valid=valid)
    text = open_held_out(data, "valid", vocabulary)
    if refused:
        with pytest.raises(InputError, match=r"data\.unit.*letter case.*data\.vocab"):
            require_known_words(text, vocabulary, data)
    else:
        assert text.oovs and require_known_words(text, vocabulary, data) is None


def test_a_text_is_read_once(tmp_path, monkeypatch):
    corpus = corpus_in(tmp_path)
    vocabulary = corpus.vocabulary()
    monkeypatch.delattr(counting, "read_sentence_parts")
    classed, order = with_classes(vocabulary, data_in(tmp_path), 3)
    assert corpus.open(classed).counts.tolist() == vocabulary.text_counts[order].tolist()


@pytest.mark.parametrize(
    ("keys", "added"),
    [
        ({}, ["fly", "east", "to"]),
        ({"min_count": 2}, ["fly"]),
        ({"vocab_size": 12}, ["fly", "east"]),
        ({"vocab_size": 3}, []),
        ({"vocab": "west\nthe\n<UNK>\n<s>\nto\n"}, ["west", "to"]),
    ],
)
def test_extending_keeps_the_old_ids(tmp_path, keys, added):
    old, _ = with_classes(corpus_in(tmp_path).vocabulary(), data_in(tmp_path), 2)
    new = corpus_in(tmp_path, "fly to the cat\nfly east\n", **keys).extend(old)
    assert new.words == (*old.words, *added)
    assert new.class_starts.tolist() == [*old.class_starts, *([len(new)] if added else [])]
    assert (counts_of(new)["cat"], counts_of(new)["dog"], new.text_counts.sum()) == (1, 0, 8)
    assert counts_of(old)["dog"] == 2


def test_extending_characters(tmp_path):
    old = corpus_in(tmp_path, unit="char").vocabulary()
    assert corpus_in(tmp_path, "a zoo <unk>\n").extend(old).words == (*old.words, "z")


@pytest.mark.parametrize("mode", MODES)
def test_weights_give_each_pass_a_fresh_share(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(counting, "BLOCK_TOKENS", 16)
    monkeypatch.setattr(layout, "BLOCK_TOKENS", 16)
    large = "".join(f"a{n} b{n} c{n} d{n} e{n} f{n}\n" for n in range(100))
    corpus = corpus_in(tmp_path, [large, "x y <unk>\n"], weights=(0.25, 3), ids=False)
    vocabulary = corpus.vocabulary()
    text = corpus.open(vocabulary)
    assert (text.tokens, counts_of(vocabulary)["x"], counts_of(vocabulary)["</s>"]) == (175 + 12, 3, 25 + 3)
    seen = Counter()
    for number in range(4):
        fields = one_pass(text, vocabulary, mode, number)
        inputs, targets, keep, mask = fields
        words = [vocabulary.words[target] for target in targets[mask > 0]]
        assert len(words) == text.tokens and words.count("x") == 3
        seen.update(words)
        assert np.array_equal(one_pass(text, vocabulary, mode, number, start=2), fields[:, 16:])
        if mode == "sentence":
            for before, word, kept in zip(inputs[mask > 0], words, keep[mask > 0], strict=True):
                if word[0] in "abcdef":
                    assert vocabulary.words[before] == (
                        "</s>" if word[0] == "a" else chr(ord(word[0]) - 1) + word[1:]
                    )
                    assert word[0] != "a" or not kept
    assert [seen[word] for word in large.split()] == [1] * 600


def test_weights_choose_the_vocabulary(tmp_path):
    texts = ["a a a a\n", "b\n"]
    assert counts_of(corpus_in(tmp_path, texts, weights=(0.5, 3), vocab_size=3).vocabulary())["b"] == 3
    with pytest.raises(InputError, match="it has 1 for 2"):
        corpus_in(tmp_path, texts, weights=(2,))


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_bytes_are_read_as_they_are(tmp_path, encode):
    content = b"\xef\xbb\xbf<s>  a\r\n\n\t\0\xff e\xcc\x81 </s>"
    corpus = corpus_in(tmp_path, encode(content), unit="byte")
    vocabulary = Vocabulary.from_json(corpus.vocabulary().to_json())
    text = corpus.open(vocabulary)
    assert (text.tokens, text.characters, text.oovs, text.words) == (len(content), len(content), 0, 5)
    reader = Reader(text, vocabulary, mode="stream", sequences=1, window=len(content), training_seed=(1, 1))
    (batch,) = reader.batches()
    assert vocabulary.decode_bytes(batch.targets[:, 0]) == content
    assert vocabulary.decode_bytes(batch.inputs[:, 0]) == b"\n" + content[:-1]
    line = " <s> e\u0301\t<unk>\n"
    assert vocabulary.encode(vocabulary.split(line)) == list(line.encode())
    assert vocabulary.decode(line.encode()) == line


@pytest.mark.parametrize("seed", range(12))
def test_reading_long_lines_in_parts_changes_nothing(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    fields = ["a", "cat", "e\u0301", "<s>", "</s>", "<eos>", "<UNK>", " " * 50, "xe\u0301" * 150]
    lines = [" ".join(["id", *rng.choices(fields, k=rng.choice([0, 2, 60]))]) for _ in range(8)]
    keys = {
        "unit": ["word", "char"][seed % 2],
        "ids": seed % 3 == 0,
        "blank_lines": rng.choice(["skip", "keep"]),
    }

    def read():
        corpus = corpus_in(tmp_path, "\n".join([*lines, "id a"]), **keys)
        vocabulary = corpus.vocabulary()
        text = corpus.open(vocabulary)
        groups = text_module.read_sentence_groups(corpus.files[0], keys["blank_lines"], ids=keys["ids"])
        sentences = [words for group in groups for words in group]
        return units_of(text, vocabulary), text.words, text.sentences, text.characters, sentences

    whole = read()
    monkeypatch.setattr(text_module, "_READ_BYTES", rng.choice([3, 17, 200]))
    monkeypatch.setattr(text_module, "_PART_CHARACTERS", 20)
    assert read() == whole


def test_a_word_over_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "_PART_CHARACTERS", 200)
    monkeypatch.setattr(counting, "MAX_WORD_CHARACTERS", 1000)
    assert "cat" * 333 in corpus_in(tmp_path, "cat" * 333 + "\n").vocabulary().words
    for length in 1001, 5000:
        with pytest.raises(InputError, match="a word of over 1,000 characters"):
            corpus_in(tmp_path, "c" * length + "\n").vocabulary()
    corpus = corpus_in(tmp_path, "cat" * 1000 + "\n", unit="sentencepiece", vocab=sentencepiece_model())
    text = corpus.open(corpus.vocabulary())
    assert (text.words, text.characters, text.oovs) == (1, 3001, 0)


@pytest.mark.parametrize("mode", MODES)
def test_one_huge_line_fills_the_batch(tmp_path, mode):
    corpus = corpus_in(tmp_path, " ".join(str(n % 1000) for n in range(50_000)) + f" <unk>\n{SENTENCES}")
    vocabulary = corpus.vocabulary()
    text = corpus.open(vocabulary)
    inputs, targets, _, mask = fields = one_pass(text, vocabulary, mode, sequences=32)
    assert np.count_nonzero(mask) == text.tokens > 0.88 * mask.size
    ids = text.read(0, text.tokens) >> 3
    assert Counter(zip(inputs[mask > 0], targets[mask > 0], strict=True)) == Counter(
        zip(np.roll(ids, 1), ids, strict=True)
    )
    assert np.array_equal(one_pass(text, vocabulary, mode, start=50, sequences=32), fields[:, 400:])


@pytest.mark.parametrize(("unit", "word"), [("word", "some words "), ("char", "unspaced")])
def test_memory_does_not_grow_with_a_line(tmp_path, monkeypatch, unit, word):
    monkeypatch.setattr(text_module, "_READ_BYTES", 2**12)
    monkeypatch.setattr(text_module, "_PART_CHARACTERS", 2**12)
    monkeypatch.setattr(layout, "BUFFER_BLOCKS", 1)
    monkeypatch.setattr("rnnlm.reader.CHUNK_TOKENS", 2**12)
    peaks = []
    for tokens in 2**16, 2**18:
        corpus = corpus_in(tmp_path, word * (tokens // (2 if unit == "word" else 8)) + "\n", unit=unit)
        tracemalloc.start()
        vocabulary = corpus.vocabulary()
        reader = Reader(
            corpus.open(vocabulary), vocabulary, mode="sentence", sequences=8, window=64, training_seed=(1, 1)
        )
        assert sum(batch.tokens for batch in reader.batches()) == tokens + 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]

import errno
import hashlib
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from rnnlm import reader as reader_module
from rnnlm.corpus import cache as cache_module
from rnnlm.corpus import counting, layout
from rnnlm.corpus.tokens import tokenize
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import RnnlmError
from rnnlm.reader import Reader

INPUTS, TARGETS, KEEP, MASK = range(4)
VOCABULARY = Vocabulary([*map(str, range(3000)), "</s>", "<unk>"])
EOS, UNK = VOCABULARY.eos, VOCABULARY.unk
MODES = ["stream", "sentence"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNLM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def tokens_of(tmp_path):
    def run(sentences, vocabulary=VOCABULARY):
        (tmp_path / "text").write_text("".join(" ".join(map(str, words)) + "\n" for words in sentences))
        return tokenize([tmp_path / "text"], vocabulary, "keep")

    return run


@pytest.fixture
def tiny_buffers(monkeypatch):
    """Makes a small text cross every kind of boundary."""
    monkeypatch.setattr(counting, "BLOCK_TOKENS", 16)
    monkeypatch.setattr(layout, "BLOCK_TOKENS", 16)
    monkeypatch.setattr(layout, "BUFFER_BLOCKS", 3)
    monkeypatch.setattr(reader_module, "CHUNK_TOKENS", 40)


def whole_pass(tokens, start=0, **options):
    """[field, step, sequence]"""
    batches = list(Reader(tokens, VOCABULARY, **options).batches(start))
    for batch in batches:
        assert np.shape(batch) == (4, options["window"], options["sequences"])
        assert all(field.dtype == np.int32 for field in batch) and batch.tokens > 0
    return np.concatenate([np.empty((4, 0, options["sequences"]), np.int32), *batches], axis=1)


def counted(fields, field):
    """Sequence after sequence."""
    return fields[field].T[fields[MASK].T > 0]


def split_sentences(targets):
    return [part[:-1].tolist() for part in np.split(targets, np.flatnonzero(targets == EOS) + 1)[:-1]]


def random_case(seed):
    rng = random.Random(seed)
    lengths = [1, *rng.choices([0, 1, 2, 5, 9, 70], [2, 2, 2, 4, 4, 1], k=rng.choice([0, 2, 60]))]
    sentences = [rng.choices(range(3000), k=length) for length in lengths]
    shuffle_seed = rng.choice([None, (seed, 1)])
    return sentences, {
        "sequences": rng.choice([1, 2, 7, 33]),
        "window": rng.randint(1, 9),
        "shuffle_seed": shuffle_seed,
    }


@pytest.mark.parametrize("seed", range(30))
def test_stream_mode_predicts_each_token_once_from_the_one_before(tokens_of, tiny_buffers, seed):
    sentences, options = random_case(seed)
    fields = whole_pass(tokens_of(sentences), mode="stream", **options)
    stream = np.array([token for words in sentences for token in [*words, EOS]])
    targets = counted(fields, TARGETS)
    rotations = range(len(stream)) if options["shuffle_seed"] else [0]
    assert any(np.array_equal(targets, np.roll(stream, rotation)) for rotation in rotations)
    assert np.array_equal(counted(fields, INPUTS), np.roll(targets, 1))
    assert not fields[KEEP, 0].any() and fields[KEEP, 1:].all()


@pytest.mark.parametrize("seed", range(30))
def test_sentence_mode_predicts_each_sentence_once_from_zero_state(tokens_of, tiny_buffers, seed):
    sentences, options = random_case(seed)
    fields = whole_pass(tokens_of(sentences), mode="sentence", **options)
    inputs, targets = counted(fields, INPUTS), counted(fields, TARGETS)
    assert sorted(split_sentences(targets)) == sorted(sentences)
    assert np.array_equal(inputs, np.roll(targets, 1))
    assert np.array_equal(counted(fields, KEEP), inputs != EOS)
    assert (np.diff(fields[MASK], axis=0) <= 0).all(), "padding comes only at a sequence's end"
    assert fields.min() >= 0 and fields.max() < len(VOCABULARY)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(8))
def test_resuming_is_exact(tokens_of, tiny_buffers, mode, seed):
    sentences, options = random_case(seed)
    options |= {"mode": mode, "training_seed": (seed, 2), "reset_rate": 0.5}
    tokens = tokens_of(sentences)
    fields = whole_pass(tokens, **options)
    count = fields.shape[1] // options["window"]
    for start in {1, count // 3, count - 1, count, count + 5}:
        assert np.array_equal(whole_pass(tokens, start, **options), fields[:, start * options["window"] :])


@pytest.mark.parametrize("mode", MODES)
def test_a_line_of_100000_words(tokens_of, mode):
    fields = whole_pass(tokens_of([[1], [2] * 100_000, [3]]), mode=mode, sequences=4, window=500)
    assert np.count_nonzero(fields[MASK]) == 100_005
    assert np.count_nonzero(counted(fields, KEEP) == 0) == (4 if mode == "stream" else 3)


def test_shuffling_mixes_the_whole_text_and_wastes_little(tokens_of):
    sentences = [[number] * (1 + number % 40) for number in range(3000)]
    tokens = tokens_of(sentences)
    passes = [
        whole_pass(tokens, mode="sentence", sequences=8, window=10, shuffle_seed=(1, n)) for n in (1, 2)
    ]
    orders = [[words[0] for words in split_sentences(counted(fields, TARGETS))] for fields in passes]
    assert abs(np.corrcoef([range(3000), *orders]) - np.eye(3)).max() < 0.1
    assert np.count_nonzero(passes[0][MASK] == 0) < 8 * (40 + 10)


def test_oovs_and_markers_inside_a_line(tokens_of):
    tokens = tokens_of([["zebra", "<unk>", "</s>", 12], []])
    assert (tokens.tokens, tokens.sentences, tokens.words, tokens.oovs, tokens.characters) == (6, 2, 4, 1, 21)
    assert whole_pass(tokens, mode="sentence", sequences=1, window=6)[:, :, 0].tolist() == [
        [EOS, UNK, UNK, EOS, 12, EOS],
        [UNK, UNK, EOS, 12, EOS, EOS],
        [0, 1, 1, 1, 1, 0],
        [2, 1, 1, 1, 1, 1],
    ]


@pytest.mark.parametrize("mode", MODES)
def test_rarest_words_train_unk(tokens_of, tiny_buffers, mode):
    sentences = [[0, number] for number in range(1, 1001)]
    options = {"mode": mode, "sequences": 3, "window": 7}
    fields = whole_pass(tokens_of(sentences), training_seed=(1, 1), **options)
    targets = counted(fields, TARGETS)
    assert 430 < np.count_nonzero(targets == UNK) < 570 and np.count_nonzero(targets == 0) == 1000
    assert np.array_equal(fields[INPUTS, 1:], fields[TARGETS, :-1])
    assert not np.array_equal(fields, whole_pass(tokens_of(sentences), training_seed=(1, 2), **options))
    assert UNK not in whole_pass(tokens_of(sentences), **options)[TARGETS]
    with_unk = whole_pass(tokens_of([*sentences, ["<unk>"]]), training_seed=(1, 1), **options)
    assert np.count_nonzero(with_unk[TARGETS] == UNK) == 1


def test_stream_training_resets_at_some_sentence_ends(tokens_of):
    tokens = tokens_of([[1, 2]] * 4000)
    fields = whole_pass(tokens, mode="stream", sequences=1, window=100, training_seed=(1, 1), reset_rate=0.1)
    reset_inputs = fields[INPUTS][fields[KEEP] == 0]
    assert 330 < len(reset_inputs) < 470 and (reset_inputs == EOS).all()


def test_abandoning_a_pass_ends_its_thread(tokens_of, tiny_buffers):
    before = set(threading.enumerate())
    batches = Reader(tokens_of([[1] * 500]), VOCABULARY, mode="stream", sequences=2, window=2).batches()
    next(batches)
    assert set(threading.enumerate()) - before
    del batches
    assert not set(threading.enumerate()) - before


def test_a_pipe_is_tokenised():
    reading, writing = os.pipe()
    os.write(writing, b"1 2\n")
    os.close(writing)
    tokens = tokenize([Path(f"/dev/fd/{reading}")], VOCABULARY, "skip")
    codes = np.array([1 << 3 | 1, 2 << 3 | 1, EOS << 3 | 5], np.int32)
    assert (tokens.tokens, [*tokens.digests.values()]) == (3, [hashlib.sha256(codes).hexdigest()])
    os.close(reading)


def test_small_texts_leave_nothing_in_the_cache(tokens_of, cache):
    assert tokens_of([[1]]).tokens == 2
    assert not list(cache.iterdir())


def test_the_cache_follows_content_and_vocabulary(tokens_of, cache, monkeypatch):
    monkeypatch.setattr(cache_module, "CACHED_FROM_BYTES", 0)
    first = tokens_of([[1, 2]])
    (path,) = cache.iterdir()
    inode = path.stat().st_ino
    assert tokens_of([[1, 2]]).digests == first.digests and path.stat().st_ino == inode
    edited = tokens_of([[1, 3]])
    assert edited.digests != first.digests and edited.counts[3] == 1
    assert tokens_of([[1, 2]], Vocabulary(["1", "</s>", "<unk>"])).oovs == 1
    os.truncate(path, 9)
    assert tokens_of([[1, 2]]).tokens == 3


def test_jobs_share_the_cache_and_clear_it(tokens_of, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "CACHED_FROM_BYTES", 0)
    oldest = tokens_of([[7]])
    for number in range(12):
        tokens_of([[number, 0]])
    for path in cache.iterdir():
        os.utime(path, (0, 0))
    (tmp_path / "shared").write_text("1 2 3\n" * 5000)
    with ThreadPoolExecutor(4) as jobs:
        results = jobs.map(lambda _: tokenize([tmp_path / "shared"] * 2, VOCABULARY, "skip"), range(4))
        assert [tokens.tokens for tokens in results] == [40_000] * 4
    assert len(list(cache.iterdir())) <= 9
    assert counted(whole_pass(oldest, mode="stream", sequences=1, window=2), TARGETS).tolist() == [7, EOS]


@pytest.mark.parametrize("damage", ["zeroed", "flipped", "empty", "another's"])
def test_a_damaged_cache_is_made_again(tokens_of, cache, monkeypatch, damage):
    monkeypatch.setattr(cache_module, "CACHED_FROM_BYTES", 0)
    sentences = [[1, 2, 3]] * 100
    expected = tokens_of(sentences).read(0, 400)
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    tokens_of([[4]])
    (other,) = set(cache.iterdir()) - {path}
    damaged = {"zeroed": bytes(512) + whole[512:], "flipped": b"\3" + whole[1:], "empty": b""}
    path.write_bytes(damaged.get(damage, other.read_bytes()))
    assert np.array_equal(tokens_of(sentences).read(0, 400), expected)
    assert path.read_bytes() == whole


def test_damage_while_in_use_is_an_error(tokens_of, cache, monkeypatch):
    monkeypatch.setattr(cache_module, "CACHED_FROM_BYTES", 0)
    tokens = tokens_of([[1, 2, 3]])
    (path,) = cache.iterdir()
    path.write_bytes(bytes(100))
    with pytest.raises(RnnlmError, match="damaged while in use"):
        whole_pass(tokens, mode="stream", sequences=1, window=4)


@pytest.mark.parametrize("full_disks", [1, 2])
def test_a_full_disk_does_not_stop_the_job(tokens_of, cache, monkeypatch, full_disks):
    monkeypatch.setattr(cache_module, "CACHED_FROM_BYTES", 0)
    monkeypatch.setattr("rnnlm.corpus.text._READ_BYTES", 64)
    write, failures = os.pwrite, []

    def write_little(descriptor, content, start):
        if start > 1000 and len(failures) < full_disks:
            failures.append(start)
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, content[:100], start)

    monkeypatch.setattr(os, "pwrite", write_little)
    fields = whole_pass(tokens_of([[n] for n in range(900)]), mode="stream", sequences=1, window=50)
    assert counted(fields, TARGETS)[::2].tolist() == [*range(900)]
    assert len(failures) == full_disks and not list(cache.iterdir())


def test_a_cache_that_cannot_be_made_does_not_stop_the_job(tokens_of, cache, monkeypatch):
    monkeypatch.setattr(cache_module, "CACHED_FROM_BYTES", 0)
    cache.parent.mkdir()
    cache.write_text("in the way")
    assert tokens_of([[1, 2]]).tokens == 3

import bz2
import gzip
import lzma
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

from rnnlm.corpus import text
from rnnlm.corpus.text import read_lines, read_rows, read_sentence_groups, split_words
from rnnlm.errors import InputError

CLEAN = "the café opens\n猫 が いる\n"
SENTENCES = [["the", "café", "opens"], ["猫", "が", "いる"]]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


def sentences_of(source, blank_lines="skip"):
    return [words for group in read_sentence_groups(source, blank_lines) for words in group]


def saved(directory, content, name="text.txt"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("read_bytes", [1, 2, 5, 2**18])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \n\n\t\n"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace(" ", "\u00a0\u3000"),
        CLEAN.replace(" ", "\u2028\x85\x0c"),
        "<s> the café opens </s>\n<s> </s>\n</s> 猫 が いる </s>\n",
    ],
)
def test_every_way_of_saving_gives_the_same_sentences(tmp_path, monkeypatch, content, read_bytes):
    monkeypatch.setattr(text, "_READ_BYTES", read_bytes)
    assert sentences_of(saved(tmp_path, content)) == SENTENCES


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_text_is_known_by_name_or_content(tmp_path, suffix):
    content = COMPRESSORS[suffix](CLEAN.encode())
    assert sentences_of(saved(tmp_path, content, f"text.{suffix}")) == SENTENCES
    assert sentences_of(saved(tmp_path, content * 2)) == SENTENCES * 2


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_damaged_compressed_text_is_named(tmp_path, suffix):
    content = COMPRESSORS[suffix](CLEAN.encode() * 50)
    for damaged in content[:-9], content[:30] + b"\xff" * 9 + content[39:]:
        with pytest.raises(InputError, match=f"text.{suffix}"):
            sentences_of(saved(tmp_path, damaged, f"text.{suffix}"))


@pytest.mark.parametrize(
    ("encoding", "line"), [("utf-16", 1), ("utf-16-le", 1), ("utf-16-be", 1), ("utf-32", 1), ("latin-1", 3)]
)
def test_other_encodings_are_refused(tmp_path, encoding, line):
    with pytest.raises(InputError, match=rf"text.txt, line {line}: .*save the file as UTF-8"):
        sentences_of(saved(tmp_path, "a\r\nb\rcafé noir\n".encode(encoding)))


def test_missing_empty_and_directory_are_named(tmp_path):
    for path in tmp_path / "absent", tmp_path, saved(tmp_path, ""), saved(tmp_path, "\n<s> </s>\n", "blank"):
        with pytest.raises(InputError, match=path.name):
            sentences_of(path, "keep")


def test_blank_lines(tmp_path):
    path = saved(tmp_path, "a\n\n</s>\nb c\n")
    assert sentences_of(path, "keep") == [["a"], [], [], ["b", "c"]]
    assert list(read_lines(path)) == ["a", "", "</s>", "b c"]
    assert list(read_rows(path)) == [(1, ["a"]), (3, ["</s>"]), (4, ["b", "c"])]
    assert list(read_lines(saved(tmp_path, ""))) == []


def test_markers_inside_a_line_stay():
    assert split_words("<s> a </s> <unk> b </s> </s>") == ["a", "</s>", "<unk>", "b"]


def test_long_lines(tmp_path, monkeypatch):
    path = saved(tmp_path, "a\n" + "word " * 100_000)
    assert len(sentences_of(path)[1]) == 100_000
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 400_000)
    with pytest.raises(InputError, match="line 2: longer than 400,000"):
        list(read_lines(path))


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_process_substitution(encode):
    reading, writing = os.pipe()
    os.write(writing, encode(CLEAN.encode()))
    os.close(writing)
    assert sentences_of(f"/dev/fd/{reading}") == SENTENCES
    os.close(reading)


def test_standard_input_is_answered_line_by_line():
    script = "from rnnlm.corpus.text import *\nfor line in read_lines(None): print(len(line), flush=True)"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        for line, answer in (b"a\n", b"1\n"), (b"\n", b"0\n"), ("é b\r\n".encode(), b"3\n"):
            child.stdin.write(line)
            assert child.stdout.readline() == answer


def test_other_kinds_of_file_are_named(tmp_path):
    clean = saved(tmp_path, CLEAN)
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.write(clean)
    with tarfile.open(tmp_path / "tar", "w:gz") as archive:
        archive.add(clean)
    saved(tmp_path, b"mmap lm http://kheafield.com/code format version 5\n\0\0", "KenLM")
    for kind in "zip", "tar", "KenLM":
        with pytest.raises(InputError, match=f"is a {kind} .*where a text file is expected"):
            sentences_of(tmp_path / kind)


def test_lines_of_bytes_are_untouched(tmp_path):
    path = saved(tmp_path, b" a\r\n\n\xff\xc3\xa9")
    assert [line for lines in text.read_byte_lines(path) for line in lines] == [" a\r", "", "\udcffé"]

"""Reading files of lattices in any of the formats, and writing the rescored ones."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from xopen import xopen

from rnnlm.corpus.text import decode_passages, read_blocks, source_name
from rnnlm.errors import InputError
from rnnlm.files import replacing, require_replaceable
from rnnlm.formats.lattices import kaldi, slf
from rnnlm.formats.lattices.lattice import Lattice

_HEAD_BYTES = 4200  # a key, and what follows it
_COMPRESSIONS = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst"}


def read_lattices(
    paths: str | Path | Sequence[str | Path], words: str | Path | None = None
) -> Iterator[Lattice]:
    """The lattices of SLF files and Kaldi archives, one at a time. `words` is Kaldi's words.txt."""
    table = None if words is None else kaldi.read_word_table(words)
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    return (lattice for path in paths for lattice in _read_file(path, table))


def _read_file(path: str | Path, table: dict[int, str] | None) -> Iterator[Lattice]:
    name, blocks, head = source_name(path), read_blocks(path), b""
    while len(head) < _HEAD_BYTES and (block := next(blocks, b"")):
        head += block
    blocks = chain([head], blocks)
    if kaldi.BINARY_START.match(head):
        yield from kaldi.read_binary(io.BufferedReader(_Blocks(blocks)), name, _needed(table, name))
        return
    passages = decode_passages(blocks, name)
    lines = chain.from_iterable(enumerate(text.split("\n"), first) for first, text in passages)
    first = next((line for line in lines if line[1].strip()), None)
    if first is None:
        raise InputError(f"{name} is empty: it holds no lattice")
    if slf.FIRST_LINE.match(first[1]):
        yield from slf.read_slf(chain([first], lines), name, _stem(Path(path)))
    else:
        yield from kaldi.read_text(chain([first], lines), name, _needed(table, name))


def _stem(path: Path) -> str:
    """The name without its extensions, but with the dots of an id such as sw02001-A_0.98-11.56."""
    return re.sub(r"(\.([A-Za-z]+|bz2))+$", "", path.name) or path.name


def _needed(table: dict[int, str] | None, name: str) -> dict[int, str]:
    if table is None:
        raise InputError(f"{name} is not SLF; if it is a Kaldi archive, give its words.txt as --words")
    return table


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._left = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


class LatticeWriter(ExitStack):
    """Writes one file, or a directory of files named as the inputs are. A file appears only when whole.

    `out` is a directory if it is one or ends in a slash, and for several SLF files.
    """

    def __init__(self, out: str, inputs: Sequence[Path], other_inputs: Sequence[Path]) -> None:
        super().__init__()
        if out == "-":
            raise InputError("--out needs a file or a directory, since standard output has the best paths")
        self._out, self._inputs, self._protected = Path(out), inputs, [*inputs, *other_inputs]
        self._in_directory = out.endswith(os.sep) or self._out.is_dir()
        self._path: Path | None = None
        self._format = ""

    def write(self, lattice: Lattice, content: bytes) -> None:
        if self._path is None:
            self._in_directory |= isinstance(lattice, slf.SlfLattice) and len(self._inputs) > 1
            self._check()
        path = self._out / Path(lattice.file).name if self._in_directory else self._out
        if path != self._path:
            self.close()
            self._path, self._format = path, lattice.format
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.enter_context(replacing(path.resolve()))
            compression: Any = _COMPRESSIONS.get(path.suffix)
            self._file = self.enter_context(xopen(partial, "wb", threads=0, format=compression))
        if lattice.format != self._format:
            raise lattice.fault(
                f"one file cannot hold {self._format} and {lattice.format}: give --out a directory"
            )
        self._file.write(content)

    def _check(self) -> None:
        names = Counter(path.name for path in self._inputs)
        if self._in_directory and len(names) < len(self._inputs):
            raise InputError(f"--out: two inputs are named {names.most_common(1)[0][0]}")
        for path in [self._out / name for name in names] if self._in_directory else [self._out]:
            require_replaceable(path, self._protected)

"""Kaldi's archives of lattices, compact or not, as text or in OpenFst's binary form."""

import math
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from rnnlm.corpus.text import Source, read_rows, source_name
from rnnlm.errors import InputError
from rnnlm.formats.lattices.lattice import ARC, END, EPSILON, Expansion, Lattice
from rnnlm.formats.weights import LatticeWeights

MAGIC = struct.pack("<i", 2125659606)
BINARY_START = re.compile(rb"\s*\S+ " + re.escape(MAGIC))

_ARC_TYPES = {True: b"compactlattice44", False: b"lattice4"}  # by whether the lattice is compact
_HEADER = struct.Struct("<iiQqqq")  # version, flags, properties, start, states, arcs
_VERSION, _EXPANDED_AND_MUTABLE, _SYMBOL_TABLES = 2, 3, 3
_INT, _COUNT, _COSTS = struct.Struct("<i"), struct.Struct("<q"), struct.Struct("<ff")
# Labels and costs. Then the number of transition ids if the lattice is compact, or else the next state.
_ARC = struct.Struct("<iiffi")
_MOST_TRANSITIONS = 2**24
_TRANSITIONS = re.compile(r"[0-9_]*")


def read_word_table(source: Source) -> dict[int, str]:
    """Kaldi's words.txt."""
    words: dict[int, str] = {}
    for line, fields in read_rows(source):
        if len(fields) != 2 or not fields[1].isdecimal():
            raise InputError(
                f"{source_name(source)}, line {line}: expected `word id`, as in Kaldi's words.txt"
            )
        if words.setdefault(int(fields[1]), fields[0]) != fields[0]:
            raise InputError(f"{source_name(source)}, line {line}: another word has the id {fields[1]}")
    if not words:
        raise InputError(f"{source_name(source)} is empty")
    return words


@dataclass(frozen=True, eq=False)
class _KaldiLattice(Lattice):
    compact: bool
    transitions: list[Any]  # each arc's ids as the file has them, to be written back unread

    def _states(self, expansion: Expansion) -> list[list[tuple[int, int, float, float, Any]]]:
        """Each state's arcs, as (target, word, graph, acoustic, transitions), with a final weight last."""
        states: list[list[Any]] = [[] for _ in range(expansion.sources.max(initial=-1) + 1)]
        old = self.arcs[expansion.origins]
        columns = expansion.targets, old["word"], expansion.graph, old["acoustic"], expansion.origins
        order = (expansion.targets == END).argsort(kind="stable")
        for source, *arc, origin in zip(
            *(x[order].tolist() for x in (expansion.sources, *columns)), strict=True
        ):
            states[source].append((*arc, self.transitions[origin]))
        return states


class TextLattice(_KaldiLattice):
    format = "Kaldi's text"

    def encode(self, expansion: Expansion, weights: LatticeWeights) -> bytes:
        lines = [f"{self.utterance} "]
        for source, arcs in enumerate(self._states(expansion)):
            for target, word, graph, acoustic, transitions in arcs:
                weight = f"{graph:.9g},{acoustic:.9g}" + f",{transitions}" * self.compact
                labels = word if self.compact else f"{transitions}\t{word}"
                lines.append(
                    f"{source}\t{weight}" if target == END else f"{source}\t{target}\t{labels}\t{weight}"
                )
        return "\n".join([*lines, "", ""]).encode()


class BinaryLattice(_KaldiLattice):
    format = "Kaldi's binary"

    def encode(self, expansion: Expansion, weights: LatticeWeights) -> bytes:
        states = self._states(expansion)
        parts = [f"{self.utterance} ".encode(), MAGIC]
        parts += [_INT.pack(len(name)) + name for name in (b"vector", _ARC_TYPES[self.compact])]
        parts += [_HEADER.pack(_VERSION, 0, _EXPANDED_AND_MUTABLE, 0 if states else -1, len(states), 0)]
        for arcs in states:
            _, _, *costs, ids = arcs.pop() if arcs[-1][0] == END else (END, EPSILON, math.inf, math.inf, b"")
            parts += [_COSTS.pack(*costs), _INT.pack(len(ids) // 4) + ids if self.compact else b""]
            parts += [_COUNT.pack(len(arcs))]
            for target, word, graph, acoustic, ids in arcs:
                if self.compact:
                    parts += [_ARC.pack(word, word, graph, acoustic, len(ids) // 4), ids, _INT.pack(target)]
                else:
                    parts += [_ARC.pack(ids, word, graph, acoustic, target)]
        return b"".join(parts)


def read_text(lines: Iterable[tuple[int, str]], file: str, words: Mapping[int, str]) -> Iterator[Lattice]:
    """From numbered lines. An entry is its key, a line for each arc or final state, and a blank line."""
    lines = iter(lines)
    for _, key in lines:
        if not (key := key.strip()):
            continue
        arcs, transitions, compact, closed = [], [], True, False
        for number, line in lines:
            if closed := not line.strip():
                break
            try:
                arc, ids, shows_compact = _parse_line(line.split())
            except ValueError:
                raise InputError(
                    f"{file}, utterance {key}, line {number}: expected a Kaldi arc such as "
                    f"`0 1 7 2.5,90.1,3_3`, a final state or a blank line, not {line[:40]!r}; "
                    "is the file cut short?"
                ) from None
            arcs.append(arc)
            transitions.append(ids)
            compact &= shows_compact
        table = np.array(arcs, ARC)
        lattice = TextLattice(file, key, arcs[0][0] if arcs else 0, table, words, compact, transitions)
        # Kaldi lets the last entry do without its blank line, so only loose ends can show a cut.
        if not closed and not (arcs and np.isin(table["target"], [END, *table["source"]]).all()):
            raise lattice.fault("the file is cut short")
        yield lattice


def _parse_line(fields: list[str]) -> tuple[tuple[int, int, int, float, float], str, bool]:
    """The arc, its transition ids, and whether the line can be a compact lattice's."""
    graph, acoustic, *rest = fields.pop().split(",") if "," in fields[-1] else ("0", "0", "")
    (ids,) = rest or [""]
    if len(fields) == 4:
        ids, rest = fields.pop(2), []
    numbers = [*map(int, fields)]
    source, target, word = (*numbers, END, EPSILON) if len(numbers) == 1 else numbers
    if not 0 <= min(numbers) <= max(numbers) < 2**31 or not _TRANSITIONS.fullmatch(ids):
        raise ValueError(fields)
    if not rest and not ids and target != END:
        raise ValueError(fields)
    return (source, target, word, float(graph), float(acoustic)), ids, bool(rest)


def read_binary(stream: BinaryIO, file: str, words: Mapping[int, str]) -> Iterator[Lattice]:
    while key := _read_key(stream):
        try:
            yield BinaryLattice(file, key, **_read_fst(stream), words=words)
        except struct.error:
            raise InputError(f"{file}, utterance {key}: the file is cut short") from None
        except ValueError as error:
            raise InputError(f"{file}, utterance {key}: {error}") from None


def _read_key(stream: BinaryIO) -> str:
    key = b""
    while (byte := stream.read(1)) and not (key and byte == b" ") and len(key) < 4096:
        key += byte.strip()
    return key.decode(errors="backslashreplace")


def _read_fst(stream: BinaryIO) -> dict[str, Any]:
    read = stream.read

    def string(size: int = 1) -> bytes:
        return counted(_INT.unpack(read(4))[0], size)

    def counted(count: int, size: int) -> bytes:
        if not 0 <= count <= _MOST_TRANSITIONS:
            raise ValueError("the file is damaged")
        return read(count * size)

    if struct.unpack("4s", read(4)) != (MAGIC,):
        raise ValueError("the file is damaged, or this entry is not a binary lattice")
    kind, arc_type = string(), string()
    _, flags, _, start, states, _ = _HEADER.unpack(read(_HEADER.size))
    if kind != b"vector" or arc_type not in _ARC_TYPES.values() or flags & _SYMBOL_TABLES:
        raise ValueError(
            f"this is an FST of {arc_type[:40].decode(errors='replace')} arcs, not a Kaldi lattice"
        )
    compact, arcs, transitions = arc_type == _ARC_TYPES[True], [], []
    for state in range(states):
        graph, acoustic = _COSTS.unpack(read(_COSTS.size))
        ids = string(4) if compact else b""
        if graph != math.inf:
            arcs.append((state, END, EPSILON, graph, acoustic))
            transitions.append(ids)
        for _ in range(*_COUNT.unpack(read(_COUNT.size))):
            ids, word, graph, acoustic, target = _ARC.unpack(read(_ARC.size))
            if compact:
                ids = counted(target, 4) if target else b""
                (target,) = _INT.unpack(read(4))
            if not 0 <= target < states:
                raise ValueError("the file is damaged")
            arcs.append((state, target, word, graph, acoustic))
            transitions.append(ids)
    return {"start": start, "arcs": np.array(arcs, ARC), "compact": compact, "transitions": transitions}

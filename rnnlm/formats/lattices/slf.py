"""HTK's standard lattice format, as HTK, pocketsphinx, RASR, SRILM and sphinx4 write it."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from rnnlm.errors import InputError
from rnnlm.formats.lattices.lattice import ARC, END, EPSILON, NOT_WORDS, Expansion, Lattice
from rnnlm.formats.weights import LatticeWeights

Fields = dict[str, str]  # values as the file spells them

FIRST_LINE = re.compile(r"\s*(#|[A-Za-z]+=)")

_SHORT_NAMES = {
    **{"UTTERANCE": "U", "NODES": "N", "LINKS": "L", "time": "t", "WORD": "W", "var": "v"},
    **{"START": "S", "END": "E", "acoustic": "a", "language": "l"},
}
# A single quote never opens a string here, since pocketsphinx leaves the one in 'em bare.
_FIELD = re.compile(r'#.*|[^\s=]+="(?:\\.|[^"\\])*"(?!\S)|(?:\\.|\S)+')
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")
_NULL = "!NULL"
# Those that are written anew, and the posterior, which no longer holds.
_STALE_FIELDS = frozenset(("J", "S", "E", "W", "a", "l", "p"))


@dataclass(frozen=True, eq=False)
class SlfLattice(Lattice):
    format = "SLF"
    scale: float | None
    penalty: float | None
    times: dict[int, float]
    extras: list[str]  # each link's other fields

    @property
    def stated_weights(self) -> tuple[float | None, float | None]:
        return self.scale, self.penalty

    def encode(self, expansion: Expansion, weights: LatticeWeights) -> bytes:
        """Words go on the links, and the cost of </s> on links to an end node of its own."""
        old, end = self.arcs[expansion.origins], int(expansion.sources.max(initial=-1)) + 1
        nodes = dict(zip(expansion.sources.tolist(), old["source"].tolist(), strict=True))
        times = [self.times.get(nodes[node]) for node in range(end)]
        times += [max((time for time in times if time is not None), default=None)] if end else []
        lines = ["VERSION=1.0", f"UTTERANCE={_spelled(self.utterance)}", "lmname=rnnlm"]
        if scale := weights.acoustic_scale:
            lines += [f"lmscale={1 / scale:.9g}", f"wdpenalty={0.0 - weights.word_penalty / scale:.9g}"]
        lines += ["start=0", f"end={end}"] if end else []
        lines += [f"N={len(times)} L={len(old)}"]
        lines += [f"I={node}" if time is None else f"I={node} t={time}" for node, time in enumerate(times)]
        words = {number: _spelled(word) for number, word in self.words.items()}
        targets = np.where(expansion.targets == END, end, expansion.targets)
        links = expansion.sources, targets, old["word"], 0.0 - old["acoustic"], 0.0 - expansion.graph
        for number, (source, target, word, acoustic, language, origin) in enumerate(
            zip(*(column.tolist() for column in (*links, expansion.origins)), strict=True)
        ):
            scores = f"a={acoustic:.10g} l={language:.10g}"
            lines.append(f"J={number} S={source} E={target} W={words[word]} {scores}{self.extras[origin]}")
        return "\n".join([*lines, ""]).encode()


def read_slf(lines: Iterable[tuple[int, str]], file: str, utterance: str) -> Iterator[Lattice]:
    """From numbered lines. `utterance` names a lattice that has no name. Files may be joined end to end."""
    parsed = _Parsed(file, utterance)
    for number, line in lines:
        try:
            if not (fields := _fields(line)):
                continue
            if "J" in fields:
                parsed.add_link(fields)
            elif "I" in fields:
                parsed.add_node(fields)
            else:
                if parsed.links or parsed.nodes or ("L" in parsed.header and "VERSION" in fields):
                    yield parsed.lattice()
                    parsed = _Parsed(file, utterance)
                parsed.add_header(fields)
        except (ValueError, KeyError, OverflowError) as error:
            cause = f"it has no field {error.args[0]}" if isinstance(error, KeyError) else error
            raise parsed.fault(f"line {number}, {line[:60]!r}, is cut short or is not SLF: {cause}") from None
    yield parsed.lattice()


@dataclass
class _Parsed:
    """As much of a lattice as has been read."""

    file: str
    utterance: str
    header: dict[str, float] = field(default_factory=dict)
    nodes: dict[int, Fields] = field(default_factory=dict)
    times: dict[int, float] = field(default_factory=dict)
    links: list[tuple[int, int, str | None, float, float]] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    nats: float = 1.0  # in one unit of the scores; 0 if they are plain probabilities

    def fault(self, message: str) -> InputError:
        return InputError(f"{self.file}, utterance {self.utterance}: {message}")

    def add_header(self, fields: Fields) -> None:
        if "SUBLAT" in fields:
            raise self.fault("it has sub-lattices: expand them first")
        if "U" in fields:
            self.utterance = _unescaped(fields["U"])
        self.header |= {name: int(fields[name]) for name in ("N", "L", "start", "end") if name in fields}
        self.header |= {name: float(fields[name]) for name in ("lmscale", "wdpenalty") if name in fields}
        if "base" in fields:
            if (base := float(fields["base"])) == 1 or not 0 <= base < math.inf:
                raise ValueError("no logarithm has this base")
            self.nats = base and math.log(base)

    def add_node(self, fields: Fields) -> None:
        self.nodes[node := _node(fields["I"])] = fields
        if "W" in fields:
            fields["W"] = _unescaped(fields["W"])
        if "t" in fields:
            self.times[node] = float(fields["t"])

    def add_link(self, fields: Fields) -> None:
        word = _unescaped(fields["W"]) if "W" in fields else None
        costs = self.cost(fields.get("l")), self.cost(fields.get("a"))
        self.links.append((_node(fields["S"]), _node(fields["E"]), word, *costs))
        if "r" in fields and self.nats != 1:
            fields["r"] = f"{-self.cost(fields['r']):.10g}"
        self.extras.append(
            "".join([f" {name}={fields[name]}" for name in fields if name not in _STALE_FIELDS])
        )

    def cost(self, score: str | float | None) -> float:
        if score is None:
            return 0.0
        if self.nats:
            return -float(score) * self.nats
        return -math.log(float(score)) if float(score) else math.inf

    def lattice(self) -> SlfLattice:
        if "N" not in self.header or "L" not in self.header:
            raise self.fault("the file is cut short or is not SLF: it has no line `N=NODES L=LINKS`")
        if len(self.links) != self.header["L"] or 0 < len(self.nodes) < self.header["N"]:
            raise self.fault(
                f"the file is cut short or damaged: it has {len(self.nodes)} nodes and "
                f"{len(self.links)} links, but its header says {self.header['N']} and {self.header['L']}"
            )
        sources, targets = {link[0] for link in self.links}, {link[1] for link in self.links}
        named = {int(self.header[name]) for name in ("start", "end") if name in self.header}
        if self.nodes and (strangers := (sources | targets | named) - self.nodes.keys()):
            raise self.fault(f"there is no node {min(strangers)}")
        starts, ends = self._terminals("start", sources - targets), self._terminals("end", targets - sources)
        if self.links and not (starts and ends):
            raise self.fault("the lattice has a cycle")
        start = starts[0] if starts else 0
        if len(starts) > 1 or self.nodes.get(start, {}).get("W", _NULL) not in NOT_WORDS:
            start = max(sources | targets | {start}) + 1
            self.links += [(start, node, None, 0.0, 0.0) for node in starts]
        self.links += [(node, END, _NULL, 0.0, 0.0) for node in ends]
        self.extras += [""] * (len(self.links) - len(self.extras))

        numbers, arcs = {_NULL: EPSILON}, []
        for index, (source, target, word, graph, acoustic) in enumerate(self.links):
            if word is None:
                # A word on a node belongs to the links that enter it.
                node = self.nodes.get(target, {})
                word = node.get("W", _NULL)
                self.extras[index] += f" v={node['v']}" if "v" in node else ""
            arcs.append((source, target, numbers.setdefault(word, len(numbers)), graph, acoustic))
        words = dict(enumerate(numbers))
        return SlfLattice(
            self.file,
            self.utterance,
            start,
            np.array(arcs, ARC),
            words,
            *self._weights(),
            self.times,
            self.extras,
        )

    def _terminals(self, which: str, loose: set[int]) -> list[int]:
        """The start or end that the header names, or else the loose ends. Times tell dead ends from those."""
        if which in self.header:
            return [int(self.header[which])]
        if loose and loose <= self.times.keys():
            time = (min if which == "start" else max)(self.times[node] for node in loose)
            loose = {node for node in loose if self.times[node] == time}
        return sorted(loose)

    def _weights(self) -> tuple[float | None, float | None]:
        if not (lmscale := self.header.get("lmscale")):
            return None, None
        penalty = self.header.get("wdpenalty")
        return 1 / lmscale, (self.cost(penalty) if self.nats else -(penalty or 0.0)) / lmscale


def _node(text: str) -> int:
    if not 0 <= (node := int(text)) < 2**31:
        raise ValueError(f"no node has the number {text}")
    return node


def _fields(line: str) -> Fields:
    fields = {}
    for item in _FIELD.findall(line) if '"' in line or "\\" in line else line.split():
        if item[0] == "#":
            break
        name, equals, value = item.partition("=")
        if equals:
            fields[_SHORT_NAMES.get(name, name)] = value
        elif item != "." or fields:  # HTK ends each of several lattices with a full stop
            raise ValueError(f"expected name=value, not {item[:20]!r}")
    return fields


def _unescaped(value: str) -> str:
    if len(value) > 1 and value[0] == value[-1] == '"':
        value = value[1:-1]
    if "\\" not in value:
        return value
    return _ESCAPE.sub(lambda m: bytes([int(m[1], 8)]) if len(m[1]) == 3 else m[1], value.encode()).decode()


def _spelled(text: str) -> str:
    escaped = re.sub(r"""["\\]|^'""", r"\\\g<0>", text)
    return escaped if text.split() == [text] else f'"{escaped}"'

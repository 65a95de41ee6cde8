"""The model file: safetensors, with the graph, the text settings and the vocabulary in its metadata."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from rnnlm.config.schema import BlankLines, LayerConfig, Mode
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError, RnnlmError
from rnnlm.files import BEST_MODEL, replacing
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Lexicon

FORMAT_VERSION = 2
# safetensors caps its header at 100 MB, where a character can take two. A longer vocabulary is a tensor.
LONGEST_VOCABULARY_IN_HEADER = 40_000_000
_VOCABULARY_TENSOR = "vocabulary"
_CHECKSUM_FIELD = ',"checksum":'


class Header(msgspec.Struct, kw_only=True):
    """What every file of ours says about itself. Its checksum follows, as a last field."""

    kind: str
    version: int = FORMAT_VERSION
    vocabulary: msgspec.Raw = msgspec.Raw(b"null")


class _ModelHeader(Header, kw_only=True):
    mode: Mode
    blank_lines: BlankLines
    layers: tuple[LayerConfig, ...]


def write_tensors(
    path: Path, header: Header, vocabulary: Vocabulary, tensors: Mapping[str, np.ndarray]
) -> None:
    """Write atomically, and never a value that is not finite."""
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise RnnlmError(f"training diverged ({name} is not finite): lower train.lrate or train.clip")
    words = vocabulary.to_json().encode()
    if len(words) > LONGEST_VOCABULARY_IN_HEADER:
        tensors[_VOCABULARY_TENSOR] = np.frombuffer(words, np.uint8)
    else:
        header = msgspec.structs.replace(header, vocabulary=msgspec.Raw(words))
    fields = msgspec.json.encode(header).decode().removesuffix("}")
    # One key, because safetensors writes several in a random order and equal runs should give equal bytes.
    metadata = {"rnnlm": f"{fields}{_CHECKSUM_FIELD}{_checksum(fields, tensors)}}}"}
    with replacing(path) as partial:
        # save_file lets other threads run, as save does not, but its file ignores the umask.
        partial.touch()
        mode = partial.stat().st_mode
        try:
            safetensors.numpy.save_file(tensors, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
        partial.chmod(mode)


def read_tensors[SomeHeader: Header](
    path: Path, kind: str, header_type: type[SomeHeader]
) -> tuple[SomeHeader, Vocabulary, dict[str, np.ndarray]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get("rnnlm", '{"kind": ""}')
            _require_kind(path, kind, msgspec.json.decode(text, type=Header))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        fields, has_checksum, checksum = text.rpartition(_CHECKSUM_FIELD)
        if has_checksum and checksum != f"{_checksum(fields, tensors)}}}":
            remedy = ". Use another copy, or rerun its training command" if kind == "model" else ""
            raise InputError(f"{path} is damaged: its content does not match its checksum{remedy}")
        header = msgspec.json.decode(text, type=header_type)
        vocabulary = Vocabulary.from_json(bytes(tensors.pop(_VOCABULARY_TENSOR, header.vocabulary)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, msgspec.DecodeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is cut short, damaged or not an rnnlm {kind} file ({error})") from error
    return header, vocabulary, tensors


class NewerFormatError(InputError):
    pass


def _require_kind(path: Path, kind: str, header: Header) -> None:
    if header.kind != kind:
        raise InputError(f"{path} is not an rnnlm {kind} file")
    if header.version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {header.version}, and this rnnlm reads up to "
            f"{FORMAT_VERSION}: upgrade rnnlm"
        )


def _checksum(fields: str, tensors: Mapping[str, np.ndarray]) -> int:
    checksum = zlib.crc32(fields.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.data, checksum)
    return checksum


def build_graph(layers: tuple[LayerConfig, ...], vocabulary: Vocabulary) -> Graph:
    return Graph(layers, Lexicon(vocabulary.counts, vocabulary.class_starts))


@dataclass(frozen=True)
class SavedModel:
    graph: Graph
    vocabulary: Vocabulary
    mode: Mode
    blank_lines: BlankLines
    tensors: dict[str, np.ndarray]

    def save(self, path: Path) -> None:
        header = _ModelHeader(
            kind="model",
            mode=self.mode,
            blank_lines=self.blank_lines,
            layers=self.graph.configs,
        )
        write_tensors(path, header, self.vocabulary, self.tensors)

    @classmethod
    def read(cls, path: Path) -> "SavedModel":
        """`path` is a model file, or a run directory, meaning its best model."""
        if path.is_dir():
            path /= BEST_MODEL
        if not path.exists():
            raise InputError(f"there is no model at {path}")
        header, vocabulary, tensors = read_tensors(path, "model", _ModelHeader)
        try:
            graph = build_graph(header.layers, vocabulary)
        except (ValueError, InputError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        for name, expected in graph.tensors.items():
            tensor = tensors.get(name)
            if tensor is None or tensor.shape != expected.shape or not np.isfinite(tensor).all():
                raise InputError(
                    f"{path} is damaged: {name} is not a finite tensor of shape {list(expected.shape)}"
                )
        return cls(graph, vocabulary, header.mode, header.blank_lines, tensors)

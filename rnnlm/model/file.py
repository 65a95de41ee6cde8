"""The model file: safetensors, with the graph, the text settings and the vocabulary in its metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from rnnlm.config.schema import BlankLines, LayerConfig, Mode
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError, RnnlmError
from rnnlm.files import replacing
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Lexicon

FORMAT_VERSION = 1
BEST_MODEL = "best.safetensors"


class Header(msgspec.Struct, kw_only=True):
    """What every file of ours says about itself."""

    kind: str
    version: int = FORMAT_VERSION


class _ModelHeader(Header, kw_only=True):
    mode: Mode
    blank_lines: BlankLines
    layers: tuple[LayerConfig, ...]
    vocabulary: msgspec.Raw


SomeHeader = TypeVar("SomeHeader", bound=Header)


def write_tensors(path: Path, header: Header, tensors: Mapping[str, np.ndarray]) -> None:
    """Write atomically, and never a value that is not finite."""
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise RnnlmError(f"training diverged ({name} is not finite): lower train.lrate or train.clip")
    # One key, because safetensors writes several in a random order and equal runs should give equal bytes.
    metadata = {"rnnlm": msgspec.json.encode(header).decode()}
    with replacing(path) as partial:
        # save_file lets other threads run, as save does not, but its file ignores the umask.
        partial.touch()
        mode = partial.stat().st_mode
        try:
            safetensors.numpy.save_file(dict(tensors), partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
        partial.chmod(mode)


def read_tensors(
    path: Path, kind: str, header_type: type[SomeHeader]
) -> tuple[SomeHeader, dict[str, np.ndarray]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get("rnnlm")
            header = None if text is None else msgspec.json.decode(text, type=Header)
            if text is None or header is None or header.kind != kind:
                raise InputError(f"{path} is not an rnnlm {kind} file")
            if header.version > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {header.version}, and this rnnlm reads up to "
                    f"{FORMAT_VERSION}: upgrade rnnlm"
                )
            names = file.keys()
            return msgspec.json.decode(text, type=header_type), {
                name: file.get_tensor(name) for name in names
            }
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, msgspec.DecodeError, TypeError) as error:
        raise InputError(f"{path} is cut short, damaged or not an rnnlm {kind} file ({error})") from error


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
            vocabulary=msgspec.Raw(self.vocabulary.to_json()),
        )
        write_tensors(path, header, self.tensors)

    @classmethod
    def read(cls, path: Path) -> "SavedModel":
        """`path` is a model file, or a run directory, meaning its best model."""
        if path.is_dir():
            path /= BEST_MODEL
        if not path.exists():
            raise InputError(f"there is no model at {path}")
        header, tensors = read_tensors(path, "model", _ModelHeader)
        try:
            vocabulary = Vocabulary.from_json(bytes(header.vocabulary))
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

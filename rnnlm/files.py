"""Writing files so that a crash loses nothing, and where caches live."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rnnlm.errors import InputError, RnnlmError

PARTIAL_SUFFIX = ".partial"
# The files of a run directory.
BEST_MODEL, CHECKPOINT, METRICS, TEST_RESULT = (
    "best.safetensors",
    "checkpoint.safetensors",
    "metrics.jsonl",
    "test.json",
)
RUN_CONFIG, VOCABULARY, LOCK = "config.toml", "vocab.txt", ".lock"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path`, synced, only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise RnnlmError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_outputs(files: Mapping[Path, bytes], inputs: Sequence[Path]) -> None:
    """Write the files that a command's --out names, but never over an input, a model or a run's file."""
    for path in files:
        require_replaceable(path, inputs)
        if path.exists() and path.resolve().suffix == ".safetensors":
            raise InputError(f"--out would overwrite the model {path}")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.resolve(), content)


def require_replaceable(path: Path, inputs: Sequence[Path]) -> None:
    """Refuse an --out that names one of the command's inputs, or a file of a run."""
    target = path.resolve()
    if target in (source.resolve() for source in inputs):
        raise InputError(f"--out would overwrite the input {path}")
    has_runs_name = target.suffix == ".safetensors" or target.name in (
        METRICS,
        TEST_RESULT,
        RUN_CONFIG,
        VOCABULARY,
    )
    if has_runs_name and any(target.with_name(name).exists() for name in (LOCK, CHECKPOINT, METRICS)):
        raise InputError(f"--out: {path} belongs to the run in {target.parent}: choose another name")
    if path.exists() and not path.is_file():
        raise InputError(f"--out: {path} is not a file")
    if path.parent.is_file():
        raise InputError(f"--out: {path.parent} is not a directory")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@functools.cache
def source_digest(*packages: str) -> str:
    """A hash of these subpackages' source, for caches that an upgrade must not reuse."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(Path(__file__).parent.joinpath(package).rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def cache_directory(name: str) -> Path:
    """Return a writable directory for one kind of cached file."""
    directory = _cache_root(os.environ.get("RNNLM_CACHE_DIR"), os.environ.get("XDG_CACHE_HOME")) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@functools.cache
def _cache_root(chosen: str | None, xdg_home: str | None) -> Path:
    usual = Path(chosen or Path(xdg_home or os.path.expanduser("~/.cache")) / "rnnlm")  # noqa: PTH111
    with suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
        if os.access(usual, os.W_OK):
            return usual.absolute()
    # Compute nodes often have a read-only home. Cached kernels are code, so nobody else may own the folder.
    shared = Path(tempfile.gettempdir()) / f"rnnlm-{os.getuid()}"
    shared.mkdir(mode=0o700, exist_ok=True)
    if shared.lstat().st_uid == os.getuid() and os.access(shared, os.W_OK):
        return shared
    private = tempfile.mkdtemp(prefix="rnnlm-")
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    return Path(private)

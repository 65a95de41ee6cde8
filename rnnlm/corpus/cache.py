"""Keeping what was worked out from large texts, by their content."""

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from rnnlm.corpus.text import is_regular_file, unreadable
from rnnlm.errors import InputError
from rnnlm.files import PARTIAL_SUFFIX, cache_directory

# Smaller texts are read again in a moment.
CACHED_FROM_BYTES = 2**23

# Raise it when the text rules or a cached file's layout change.
_FORMAT = 1
_KEPT_FILES = 8
_IDLE_SECONDS = 24 * 3600


class Fingerprint:
    """The content of some texts at one moment. `digests` lacks pipes, which cannot be read twice."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._versions = {file: _version(file) for file in files if is_regular_file(file)}
        self.digests = {str(file): _digest(file) for file in self._versions}

    def cache_path(self, kind: str, *settings: object) -> Path | None:
        """Where to keep the result for these texts and settings, if they are worth it."""
        size = sum(size for size, _ in self._versions.values())
        if size < CACHED_FROM_BYTES or any(file not in self._versions for file in self._files):
            return None
        key = (_FORMAT, [self.digests[str(file)] for file in self._files], settings)
        path = cache_directory(kind) / hashlib.sha256(msgspec.msgpack.encode(key)).hexdigest()
        mark_used(path)
        _clear_old_files(path.parent)
        return path

    def require_unchanged(self) -> None:
        for file, version in self._versions.items():
            if _version(file) != version:
                raise InputError(f"{file} changed while it was being read")


def mark_used(file: Path | int) -> None:
    """Keep other jobs from clearing a file, given by path or descriptor, out of the cache."""
    with suppress(OSError):
        os.utime(file)


def _version(file: Path) -> tuple[int, int]:
    status = Path(file).stat()
    return status.st_size, status.st_mtime_ns


def _digest(file: Path) -> str:
    try:
        with Path(file).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(file, error) from error


def _clear_old_files(directory: Path) -> None:
    """Remove what killed jobs left, and all but the latest files. Those used lately may be open elsewhere."""
    with suppress(OSError):
        latest_first = sorted(((path.stat().st_mtime, path) for path in directory.iterdir()), reverse=True)
        for rank, (used, path) in enumerate(latest_first):
            if time.time() - used > _IDLE_SECONDS and (rank >= _KEPT_FILES or path.suffix == PARTIAL_SUFFIX):
                path.unlink(missing_ok=True)

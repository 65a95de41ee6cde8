"""Keeping what was worked out from large texts, by their content."""

import hashlib
import logging
import os
import tempfile
import time
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec

from rnnlm.corpus.text import is_regular_file, unreadable
from rnnlm.errors import InputError, RnnlmError
from rnnlm.files import PARTIAL_SUFFIX, cache_directory

# Smaller texts are read again in a moment.
CACHED_FROM_BYTES = 2**23

# Raise it when the text rules or a cached file's layout change.
_FORMAT = 2
_KEPT_FILES = 8
_IDLE_SECONDS = 24 * 3600
_KIND = "tokens"
_CHECKSUM_BYTES = 4
_COPY_BYTES = 2**20

logger = logging.getLogger("rnnlm")


class Fingerprint:
    """The content of some texts at one moment. `digests` lacks pipes, which cannot be read twice."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._versions = {file: _version(file) for file in files if is_regular_file(file)}
        self.digests = {str(file): _digest(file) for file in self._versions}

    def cache_name(self, *settings: object) -> str | None:
        """What to call the result for these texts and settings, if it is worth keeping."""
        size = sum(size for size, _ in self._versions.values())
        if size < CACHED_FROM_BYTES or any(file not in self._versions for file in self._files):
            return None
        key = (_FORMAT, [self.digests[str(file)] for file in self._files], settings)
        return hashlib.sha256(msgspec.msgpack.encode(key, order="deterministic")).hexdigest()

    def require_unchanged(self) -> None:
        for file, version in self._versions.items():
            if _version(file) != version:
                raise InputError(f"{file} changed while it was being read")


class Store:
    """Bytes that are written once and then read at random. With a `name`, they are kept for later jobs.

    They go to the cache. Where that is full or cannot be written, they move to the temporary directory, and
    from there to memory. A kept file ends with a checksum of its name and content.
    """

    def __init__(self, name: str | None = None) -> None:
        self.size = 0
        self._name = name
        self._checksum = zlib.crc32((name or "").encode())
        self._descriptor: int | None = None
        self._memory = bytearray()
        self._places = iter((Store._open_in_cache, Store._open_temporary))
        self._partial: Path | None = None

    @classmethod
    def find(cls, name: str) -> "Store | None":
        """What an earlier job kept under this name, if it is still whole."""
        store = cls(name)
        with suppress(OSError, RnnlmError):
            descriptor = os.open(cache_directory(_KIND) / name, os.O_RDONLY)
            store._own(descriptor)
            store.size = os.fstat(descriptor).st_size - _CHECKSUM_BYTES
            for block in store._blocks():
                store._checksum = zlib.crc32(block, store._checksum)
            if os.pread(descriptor, _CHECKSUM_BYTES, store.size) == store._checksum_bytes():
                store.mark_used()
                return store
            logger.warning(f"warning: a file in {cache_directory(_KIND)} is damaged, and is made again")
        return None

    def append(self, content: bytes) -> None:
        if not self.size:
            self._move()
        while True:
            try:
                self._write(content, self.size)
                break
            except OSError:
                self._move()
        self.size += len(content)
        self._checksum = zlib.crc32(content, self._checksum)

    def keep(self) -> None:
        """Jobs that race write the same bytes under names of their own, so no lock is needed."""
        if self._partial and self._name:
            with suppress(OSError):
                self._write(self._checksum_bytes(), self.size)
                self._partial.replace(self._partial.with_name(self._name))
                _clear_old_files(self._partial.parent)

    def read(self, start: int, size: int) -> bytes:
        if self._descriptor is None:
            return bytes(self._memory[start : start + size])
        content = os.pread(self._descriptor, size, start)
        if len(content) != size:
            raise damaged_in_use()
        return content

    def mark_used(self) -> None:
        """Keep other jobs from clearing the file out of the cache."""
        if self._descriptor is not None:
            with suppress(OSError):
                os.utime(self._descriptor)

    def _write(self, content: bytes, start: int) -> None:
        if self._descriptor is None:
            self._memory += content
        else:
            _write_all(self._descriptor, content, start)

    def _move(self) -> None:
        """Take what has been written to the next place that has room for it."""
        self._unlink_partial()
        for open_place in self._places:
            with suppress(OSError), open_place(self) as file:
                for number, block in enumerate(self._blocks()):
                    _write_all(file.fileno(), block, number * _COPY_BYTES)
                self._own(os.dup(file.fileno()))
                return
        logger.warning(
            "warning: no room in the cache or the temporary directory, so the text stays in memory"
        )
        self._memory = bytearray().join(self._blocks())
        self._own(None)

    def _open_in_cache(self) -> IO[bytes]:
        directory = cache_directory(_KIND)
        if not self._name:
            return tempfile.TemporaryFile(dir=directory)
        partial = directory / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        file = partial.open("x+b")
        self._partial = partial
        weakref.finalize(self, _unlink, partial)
        return file

    def _open_temporary(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def _unlink_partial(self) -> None:
        if self._partial:
            _unlink(self._partial)
            self._partial = None

    def _own(self, descriptor: int | None) -> None:
        """Close the file in use, which gives its room back, and use this one."""
        if self._descriptor is not None:
            self._close()
        self._descriptor = descriptor
        if descriptor is not None:
            self._close: Callable[[], object] = weakref.finalize(self, os.close, descriptor)

    def _blocks(self) -> Iterator[bytes]:
        for start in range(0, self.size, _COPY_BYTES):
            yield self.read(start, min(_COPY_BYTES, self.size - start))

    def _checksum_bytes(self) -> bytes:
        return self._checksum.to_bytes(_CHECKSUM_BYTES, "little")


def damaged_in_use() -> RnnlmError:
    return RnnlmError("the cached copy of a text was damaged while in use: run the command again")


def _write_all(descriptor: int, content: bytes, start: int) -> None:
    done = 0
    while done < len(content):
        done += os.pwrite(descriptor, memoryview(content)[done:], start + done)


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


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

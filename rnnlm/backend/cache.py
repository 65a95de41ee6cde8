"""What a back end remembers between runs. It is never trusted: a missing or damaged entry is made again."""

import functools
import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from rnnlm.errors import RnnlmError
from rnnlm.files import cache_directory, write_atomically

log = logging.getLogger("rnnlm")


def _path(kind: str, key: str) -> Path:
    return cache_directory(kind) / hashlib.sha256(key.encode()).hexdigest()[:32]


def _checked(key: str, content: bytes) -> bytes:
    # With the key in the checksum, one entry cannot pass for another.
    return hashlib.sha256(key.encode() + content).digest() + content


def recall(kind: str, key: str) -> bytes | None:
    with suppress(OSError):
        stored = _path(kind, key).read_bytes()
        content = stored[hashlib.sha256().digest_size :]
        if stored == _checked(key, content):
            return content
    return None


def remember(kind: str, key: str, content: bytes) -> None:
    """A full or read-only disk costs only the time to make the entry again."""
    with suppress(OSError, RnnlmError):
        write_atomically(_path(kind, key), _checked(key, content))


@functools.cache
def announce_compiling(device: str) -> None:
    log.info("Compiling kernels for this %s. Later runs find them in the cache", device)

"""Cached machine code is never trusted, and the job does not depend on writing it."""

import errno
import logging
from pathlib import Path

import numpy as np
import pytest

from rnnlm.backend import cache
from rnnlm.backend.cpu import elementwise, linking
from rnnlm.backend.cpu.backend import CpuBackend


@pytest.fixture
def halve_afresh(tmp_path, monkeypatch, caplog):
    """Runs a formula as a new process would, and returns whether it was compiled."""

    def run():
        elementwise.formula_code.cache_clear()
        cache.announce_compiling.cache_clear()
        linking._engine.cache_clear()
        monkeypatch.setattr(linking, "_addresses", {})
        caplog.clear()
        x = backend.array(np.arange(20.0)[None])
        with backend.record() as program:
            backend.map(lambda x: x / 2, x, x)
        program.run()
        engines.append(linking._engine())
        np.testing.assert_array_equal(x[0], np.arange(20) / 2)
        return caplog.text.count("Compiling kernels") == 1

    backend = CpuBackend("float32", threads=1)
    engines.append(linking._engine())
    run()
    monkeypatch.setenv("RNNLM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache.log, "propagate", True)
    caplog.set_level(logging.INFO, "rnnlm")
    return run


engines = []  # they own code that other tests still call

DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "one bit": lambda content: content[:200] + bytes([content[200] ^ 4]) + content[201:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_kernel_is_compiled_again(halve_afresh, tmp_path, damage):
    assert halve_afresh()
    assert not halve_afresh()
    (path,) = tmp_path.glob("cpu/*")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert halve_afresh()
    assert not halve_afresh()


@pytest.mark.parametrize("call", ["mkdir", "write_bytes"])
def test_a_full_disk_does_not_stop_the_job(halve_afresh, tmp_path, monkeypatch, call):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache.recall("cpu", "")
    monkeypatch.setattr(Path, call, refuse)
    assert halve_afresh()
    assert not list(tmp_path.glob("cpu/*"))


def test_one_entry_cannot_pass_for_another(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNLM_CACHE_DIR", str(tmp_path))
    for key in "ab":
        cache.remember("plans", key, key.encode())
    assert cache.recall("plans", "a") == b"a"
    first, second = tmp_path.glob("plans/*")
    first.replace(second)
    assert cache.recall("plans", "a") is cache.recall("plans", "b") is None

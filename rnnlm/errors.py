"""Failures that users see as one message and an exit status."""

import importlib
from types import ModuleType


class RnnlmError(Exception):
    """The run failed: divergence, a full disk, no such device, a run directory in use."""

    exit_status = 1


class InputError(RnnlmError):
    """Bad usage, config or input. The message names the file and line, or the key."""

    exit_status = 2


class Stopped(RnnlmError):
    """A signal or a time limit ended training, with a checkpoint saved."""

    exit_status = 75


def import_extra(module: str, extra: str, remedy: str = "") -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = remedy or f"run pip install '.[{extra}]' in rnnlm's source directory"
        raise InputError(f"this needs the '{extra}' extra ({error}): {remedy}") from error

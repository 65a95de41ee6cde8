"""Tiny training runs on generated text, in this process or in real ones."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rnnlm.config.parse import load_config
from rnnlm.trainer import train
from rnnlm.training.checkpoint import Checkpoint

ROOT = Path(__file__).parent.parent
PATIENCE_SECONDS = 300
ENDLESS = "train.epochs=1000000"

DATA = """
device = "cpu"
precision = "float32"
threads = 1
[train]
epochs = 3
batch_size = 5
bptt = 8
lrate = 0.02
warmup_steps = 0
weight_decay = 0.1
[data]
train = "train.txt"
valid = "valid.txt"
"""
MODEL = "[model]\nembedding = 16\nhidden = [16]\ndropout = 0.1\nlayer_norm = false\n"


def generate_text(sentences, seed, words=30):
    """Each word is mostly followed by the next in a ring, so there is something to learn."""
    random = np.random.default_rng(seed)
    lines = []
    for _ in range(sentences):
        strides = random.choice([1, 1, 1, 7], random.integers(2, 12))
        lines.append(" ".join(f"w{word}" for word in (random.integers(words) + strides.cumsum()) % words))
    return "\n".join(lines) + "\n"


class Project:
    """A directory with texts and a config. Runs are named by their directory within it."""

    def __init__(self, path):
        self.path, self.config_file = path, path / "tiny.toml"
        self.config_file.write_text(DATA + MODEL)
        (path / "train.txt").write_text(generate_text(120, seed=1))
        (path / "valid.txt").write_text(generate_text(30, seed=2))

    def config(self, name, *overrides):
        return load_config(self.config_file, [f"out={self.path / name}", *overrides])

    def train(self, name, *overrides, **options):
        return train(self.config(name, *overrides), **options)

    def checkpoint(self, name):
        return Checkpoint.read(self.path / name / "checkpoint.safetensors")

    def metrics(self, name):
        """The lines of metrics.jsonl, without their times."""
        lines = map(json.loads, (self.path / name / "metrics.jsonl").read_text().splitlines())
        return [{key: value for key, value in line.items() if "seconds" not in key} for line in lines]

    def files(self, name):
        return {path.name: path.read_bytes() for path in (self.path / name).iterdir()}

    def command(self, name, *overrides, program=("-m", "rnnlm")):
        settings = [
            part for setting in (f"out={self.path / name}", *overrides) for part in ("--set", setting)
        ]
        return [sys.executable, *program, "train", "--config", str(self.config_file), *settings]

    def assert_same_run(self, name, other):
        assert self.metrics(name) == self.metrics(other)
        files, other_files = self.files(name), self.files(other)
        assert files.keys() == other_files.keys()
        for file in files.keys() - {"metrics.jsonl", "checkpoint.safetensors", "config.toml"}:
            assert files[file] == other_files[file], file
        np.testing.assert_equal(self.checkpoint(name).arrays, self.checkpoint(other).arrays)

    def next_epoch(self, name):
        """An override that ends an endless run soon."""
        return f"train.epochs={self.checkpoint(name).progress.epoch}"


def _heed_signals():
    """Under nohup or in a shell's background, the suite would pass these on as ignored."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def started(command, env=None, **options):
    """A process that is ended, if it still runs, when the block is left."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **(env or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "preexec_fn": _heed_signals, **options}
    with subprocess.Popen(command, text=True, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    output, errors = process.communicate(timeout=PATIENCE_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(command, **options):
    with started(command, **options) as process:
        return finish(process)


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert process.poll() is None, finish(process)
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def epoch_lines(results):
    return "".join(f"Epoch {r.epoch}: {r.lrate:f} {r.train_ppl:f} {r.val_ppl:f}\n" for r in results)

"""GPU time is scarce, so its script is rehearsed on the CPU."""

import importlib
import os
import subprocess
import sys
from argparse import Namespace
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

from tiny_models import tiny_model

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def test_the_gpu_script_reaches_its_table_and_repeats_no_finished_stage(tmp_path):
    def rehearse(*stages):
        environment = os.environ | {"REHEARSE": "1", "OUT": str(tmp_path), "PYTHON": sys.executable}
        return subprocess.run(
            [BENCHMARKS / "gpu.sh", *stages], env=environment, capture_output=True, text=True
        )

    first = rehearse()
    assert first.returncode == 0, [first.stderr, *(path.read_text() for path in tmp_path.glob("*.log"))]
    assert first.stdout.count("| yes |") == 5
    assert "| train: tiny | float32 |" in first.stdout
    assert "failed" not in first.stdout
    second = rehearse("misspelt", "speed:tiny")
    assert (second.returncode, "speed:tiny" in second.stderr) == (1, False)
    assert "| misspelt | no |" in (tmp_path / "results.md").read_text()


def test_the_python_side_of_every_feature_runs(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.chdir(tmp_path)
    features, lines = importlib.import_module("features"), ["the market rose", "the market fell"] * 4
    Path("small.txt").write_text("\n".join(lines))
    features.write_arpa(Path("mixed.arpa"), lines)
    for output, kind in (("softmax", "lstm"), ("class", "tanh")):
        tiny_model(kind).save(Path(output))
    assert all(job.call() is not None for job in features.other_jobs("small", lines, lines))


def test_a_crash_of_the_peer_leaves_our_own_figure(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    training = importlib.import_module("training")

    def enter(self, prepare, modes):
        if prepare is training.prepare_peer:
            return mock.Mock(**{"submit.side_effect": BrokenProcessPool()})
        return mock.Mock(**{"submit.return_value.result.return_value": 100.0})

    monkeypatch.setattr(training.Contest, "_enter", enter)
    options = Namespace(
        device="cuda", precisions="auto", peer_modes="tf32", seconds=1, rounds=1, command=False
    )
    assert "| auto | 1,200 |  |  | failed |" in str(training.Contest("tiny", options).rows()[0])

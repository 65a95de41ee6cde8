import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from runs import ENDLESS, ROOT, Project, epoch_lines, finish, run, started

from rnnlm import backend
from rnnlm.errors import InputError, Stopped
from rnnlm.training.workers import share_of_cores

LAUNCH = [str(Path(sys.executable).with_name("mpiexec")), "-n", "2"]
TWO = "train.workers=2"
KEYS = "data.mode=stream", "train.optimizer=sgd", "train.lrate=1", "train.schedule=constant"

# Rank 1 does something in its fifth step.
MEDDLING = """
import os, signal
from rnnlm.cli import main
from rnnlm.trainer import TrainStep

def step(self, *arguments, step=TrainStep.__call__):
    if os.environ["PMI_RANK"] == "1" and self.state.optimizer.steps == 4:
        {}
    step(self, *arguments)

TrainStep.__call__ = step
main()
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def meddled_with(project, name, statement, *keys):
    return run([*LAUNCH, *project.command(name, TWO, *keys, program=("-c", MEDDLING.format(statement)))])


def assert_close_runs(project, name, other):
    for line, other_line in zip(project.metrics(name), project.metrics(other), strict=True):
        assert line == pytest.approx(other_line, rel=1e-4)
    weights, other_weights = (project.checkpoint(run).model_tensors() for run in (name, other))
    for tensor in weights:
        np.testing.assert_allclose(weights[tensor], other_weights[tensor], atol=1e-4)


def test_two_ranks_learn_what_one_does_and_continue_exactly(project):
    unbroken = run([*LAUNCH, *project.command("two", TWO, *KEYS)])
    assert unbroken.returncode == 0, unbroken.stderr
    assert unbroken.stdout == epoch_lines(project.checkpoint("two").progress.history)
    assert unbroken.stderr.count("Device:") == 1
    project.train("one", *KEYS)
    assert_close_runs(project, "two", "one")

    every_step = "train.log_words=1"
    stopped = meddled_with(project, "broken", "signal.raise_signal(signal.SIGUSR2)", *KEYS, every_step)
    assert (stopped.returncode, stopped.stderr.count("stopped by SIGUSR2")) == (75, 1)
    assert project.checkpoint("broken").progress.pass_batches == 5
    assert run([*LAUNCH, *project.command("broken", TWO, *KEYS)]).stdout == unbroken.stdout
    project.assert_same_run("broken", "two")


def test_the_number_of_ranks_may_change_within_an_epoch(project):
    keys = "model.output=sampled", "model.samples=8", "train.lrate=0.005"
    brief = "train.max_seconds=1e-9"
    with pytest.raises(Stopped):
        project.train("mixed", *keys, brief)
    assert run([*LAUNCH, *project.command("mixed", TWO, *keys, brief)]).returncode == 75
    project.train("mixed", *keys)
    project.train("one", *keys)
    assert_close_runs(project, "mixed", "one")


def test_a_signal_to_the_launcher(project):
    with started([*LAUNCH, *project.command("run", TWO, *KEYS, ENDLESS)]) as process:
        assert process.stdout.readline().startswith("Epoch 1:")
        process.send_signal(signal.SIGTERM)
        stopped = finish(process)
    assert stopped.stderr.count("stopped by SIGTERM") == 1
    assert stopped.returncode == 75


@pytest.mark.parametrize("launcher", [LAUNCH[0], "mpiexec.openmpi"], ids=["mpich", "openmpi"])
def test_the_example_stops_with_a_checkpoint(project, launcher):
    if not shutil.which(launcher):
        pytest.skip("needs Open MPI")
    variables = {"MPIEXEC": launcher, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if "openmpi" in launcher:
        variables |= {"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_rmaps_base_oversubscribe": "1"}
        variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    settings = [f"--set={key}" for key in (f"out={project.path / 'run'}", *KEYS, "train.epoch_words=1e9")]
    command = [ROOT / "examples/mpi.sh", "2", project.config_file, *settings, "--set=train.log_words=500"]
    with started(command, env=variables) as process:
        while "words/s" not in (line := process.stderr.readline()):
            assert line
        process.terminate()
        assert finish(process).returncode == 75
    assert project.checkpoint("run").progress.tokens >= 500


def test_a_failing_rank_ends_the_job(project):
    failed = meddled_with(project, "run", "raise MemoryError('no room')", *KEYS, ENDLESS)
    assert failed.returncode == 1
    assert "rank 1: no room" in failed.stderr


def test_the_number_of_ranks_must_be_the_one_asked_for(project):
    for launch, workers in ((LAUNCH, 1), (LAUNCH, 3), ([], 2)):
        refused = run([*launch, *project.command("run", f"train.workers={workers}")])
        assert refused.returncode == 2
        assert f"train.workers is {workers}, but" in refused.stderr
    assert not (project.path / "run").exists()


def test_a_missing_extra_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(InputError, match="'mpi' extra"):
        project.train("run", TWO)


@pytest.mark.parametrize(
    ("given", "shares"),
    [
        ([{0, 1, 2, 3, 4}] * 2, [[0, 1, 2], [3, 4]]),
        ([{0, 1}, {2, 3}, {0, 1}], [[0], [2, 3], [1]]),
        ([{4, 6}] * 3, [[4], [6], [4]]),
    ],
)
def test_ranks_share_out_the_cores_that_they_were_given(given, shares):
    assert [share_of_cores(given, rank) for rank in range(len(given))] == shares


def test_ranks_take_different_gpus(monkeypatch):
    def device_of_rank(device, rank, gpus):
        monkeypatch.setattr("rnnlm.backend.cuda.gpu_count", lambda: gpus)
        return backend.device_of_rank(device, rank)

    assert [device_of_rank("auto", rank, 4) for rank in range(2)] == ["cuda:0", "cuda:1"]
    assert [device_of_rank("cuda:2", rank, 4) for rank in range(2)] == ["cuda:2", "cuda:3"]
    assert device_of_rank("cuda", 3, 1) == "cuda:0"
    assert device_of_rank("auto", 1, 0) == "auto"

"""`rnnlm train` as a batch job meets it."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from runs import ENDLESS, ROOT, Project, epoch_lines, finish, generate_text, run, started, wait_until

from rnnlm.errors import InputError, RnnlmError, Stopped
from rnnlm.files import cache_directory
from rnnlm.training import setup


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, 75), (signal.SIGHUP, 75), (signal.SIGXCPU, 75), (signal.SIGINT, -signal.SIGINT)],
)
def test_a_signal_saves_and_a_second_job_is_refused(project, number, status):
    with started(project.command("run", ENDLESS)) as process:
        printed = process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(RnnlmError, match=f"{project.path / 'run'} is in use") as refusal:
            project.train("run")
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        printed += process.stdout.read()
        stopped = finish(process)
    assert (refusal.value.exit_status, stopped.returncode) == (1, status)
    assert "Traceback" not in stopped.stderr
    assert printed == epoch_lines(project.checkpoint("run").progress.history) != ""
    last = project.next_epoch("run")
    project.train("run", last)
    project.train("unbroken", last)
    project.assert_same_run("run", "unbroken")


def test_a_full_disk_leaves_the_last_checkpoint(project):
    project.train("run", "train.epochs=1")
    before = project.files("run")
    room = len(before["checkpoint.safetensors"]) // 2
    failed = run(
        project.command("run", ENDLESS),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert failed.returncode == 1
    assert failed.stderr.splitlines()[-1].startswith(f"rnnlm: cannot write {project.path}/run/checkpoint")
    assert project.files("run") | {"config.toml": b""} == before | {"config.toml": b""}
    assert len(project.train("run")) == 3


@pytest.mark.parametrize("name", ["notes.txt", "config.toml", "vocab.txt", "best.safetensors"])
def test_other_peoples_files_are_left_alone(project, name):
    (project.path / "theirs").mkdir()
    (project.path / "theirs" / name).write_text("seed = 1\n")
    with pytest.raises(InputError, match=f"theirs holds files that are not a run's, such as {name}"):
        project.train("theirs")
    assert project.files("theirs") == {name: b"seed = 1\n"}


def test_a_read_only_home_and_a_log_in_the_run_directory(project, tmp_path):
    # Not even root can make a directory within a file. The link keeps the compiled kernels.
    home = tmp_path / "train.txt"
    (tmp_path / f"rnnlm-{os.getuid()}").symlink_to(cache_directory("tokens").parent)
    environment = {"HOME": str(home), "TMPDIR": str(tmp_path), "RNNLM_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    (tmp_path / "run").mkdir()
    with (tmp_path / "run/errors.txt").open("w") as log:
        done = run(project.command("run"), env=environment, stderr=log, umask=0o027)
    assert (done.returncode, done.stdout) == (0, epoch_lines(project.train("run")))
    assert "\r" not in project.files("run")["errors.txt"].decode()
    assert (tmp_path / "run/best.safetensors").stat().st_mode & 0o777 == 0o640


def test_goes_on_when_its_reader_leaves(project):
    with started(project.command("run", "train.epochs=40")) as process:
        assert process.stdout.readline().startswith("Epoch 1: 0.020000 ")
        process.stdout.close()
        errors = process.stderr.read()
        assert process.wait() == 0
    assert len(project.metrics("run")) == 40
    assert "Error" not in errors and "pipe" not in errors


def test_a_signal_that_also_ends_the_reader_of_the_log(project):
    with started(project.command("run", ENDLESS), stderr=subprocess.STDOUT) as process:
        while not process.stdout.readline().startswith("Epoch"):
            pass
        process.stdout.close()
        process.terminate()
        assert process.wait() == 75
    assert project.checkpoint("run").progress.history


def test_closed_standard_streams(project):
    assert run(project.command("run"), preexec_fn=lambda: os.closerange(0, 3)).returncode == 0
    project.train("unbroken")
    project.assert_same_run("run", "unbroken")


# The signal arrives inside a library that turns every exception into one of its own.
SWALLOWING = """
import signal
from rnnlm.training import setup
from rnnlm.cli import main

def plan(config):
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        raise OSError("corrupt")

setup.plan_new_run = plan
main()
"""


def test_a_signal_before_training_raises_nothing(project, monkeypatch):
    stopped = run(project.command("run", program=("-c", SWALLOWING)))
    assert (stopped.returncode, "stopped by SIGTERM" in stopped.stderr) == (75, True)
    plan = setup.plan_new_run
    monkeypatch.setattr(
        setup, "plan_new_run", lambda config: signal.raise_signal(signal.SIGUSR2) or plan(config)
    )
    with pytest.raises(Stopped, match="SIGUSR2"):
        project.train("run")


def test_a_terminal_gets_a_bar(project):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    shown = b""
    with started(project.command("run", "train.log_words=300"), stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
        done = finish(process)
    os.close(screen)
    assert (done.returncode, done.stdout) == (0, epoch_lines(project.train("run")))
    assert b"\rEpoch 3 of 3:" in shown and b"%|" in shown


def run_example(project, script, *arguments, **variables):
    """With this checkout as the `rnnlm` on the path."""
    program = project.path / "rnnlm"
    program.write_text('#!/bin/sh\nexec "$PYTHON" -m rnnlm "$@"\n')
    program.chmod(0o755)
    variables |= {"PATH": f"{project.path}:{os.environ['PATH']}", "PYTHON": project.command("")[0]}
    command = ["bash", str(ROOT / "examples" / script), str(project.config_file), *arguments]
    return started(command, env=variables, cwd=project.path, stderr=subprocess.DEVNULL)


def test_the_sweep_example(project):
    with run_example(project, "sweep.sh", "data.vocab_size", "20", "99") as process:
        done = finish(process)
    assert (done.returncode, done.stdout.splitlines()[1][:20]) == (0, "# another vocabulary")
    with run_example(project, "sweep.sh", "train.lrate", "0", "1e30", "0.02") as process:
        done = finish(process)
    ranks, settings = zip(*(line.split("\t") for line in done.stdout.splitlines()), strict=True)
    assert (done.returncode, ranks[-1]) == (1, "failed")
    assert settings == ("train.lrate=0.02", "train.lrate=0", "train.lrate=1e30")


def test_the_slurm_example_passes_the_signal_on_and_requeues(project):
    (project.path / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    (project.path / "scontrol").chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    with run_example(project, "slurm.sbatch", "--set", ENDLESS, **job) as process:
        wait_until((project.path / "runs/tiny/best.safetensors").exists, process)
        process.send_signal(signal.SIGUSR1)
        assert finish(process).returncode == 0
    assert (project.path / "requeued").read_text() == "requeue 7_3\n"


def test_the_test_figure_is_that_of_eval(project):
    """Long enough for validation to cut it into sequences, which the test figure must not do."""
    text = project.path / "valid.txt"
    text.write_text(generate_text(2000, seed=2, words=32))
    keys = "data.mode=stream", "precision=bfloat16", "data.test=valid.txt", "train.epochs=1"
    (result,) = project.train("run", *keys)
    options = "--model", project.path / "run", "--device", "cpu", "--threads", "1", "--json"
    evaluated = json.loads(run([sys.executable, "-m", "rnnlm", "eval", *options, text]).stdout)
    test = json.loads(project.files("run")["test.json"])
    assert test == evaluated
    assert 0 < abs(result.val_ppl / test["ppl"] - 1) < 0.005

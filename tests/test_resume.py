import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from runs import ENDLESS, Project, epoch_lines, generate_text, run, started, wait_until

from rnnlm.config import resolve
from rnnlm.config.parse import load_config
from rnnlm.errors import InputError, RnnlmError, Stopped
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.model.file import FORMAT_VERSION, Header, SavedModel, write_tensors
from rnnlm.trainer import train

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    "keys",
    [
        ("data.mode=sentence", "train.schedule=linear", "train.warmup_steps=3", "train.keep_epochs=true"),
        ("data.mode=stream", "train.reset_rate=0.3", "train.average_after=1", "model.weight_dropout=0.2"),
        ("model.output=sampled", "model.samples=8", "train.optimizer=sgd", "train.momentum=0.5"),
        ("model.output=sampled", "model.samples=8"),
        ("model.output=class", "model.classes=9", "model.tied=false"),
    ],
)
def test_stopping_after_every_step_changes_nothing(project, keys):
    (project.path / "train.txt").write_text(generate_text(25, seed=1))
    keys += ("train.epoch_words=110",)
    project.train("unbroken", *keys)
    stops, announced = 0, []
    while len(announced) < 3:
        announced.clear()
        try:
            project.train("broken", *keys, "train.max_seconds=1e-9", on_epoch=announced.append)
        except Stopped:
            stops += 1
    assert stops >= project.checkpoint("unbroken").arrays["steps"][0] >= 9
    assert project.checkpoint("broken").progress.pass_number > 1
    project.assert_same_run("broken", "unbroken")


def test_a_signal_during_validation_loses_nothing(project, monkeypatch):
    (project.path / "valid.txt").write_text(generate_text(400, seed=2))
    project.train("unbroken")
    logprobs = Evaluator.logprobs
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="SIGUSR1"):
        patch.setattr(
            Evaluator, "logprobs", lambda *given: signal.raise_signal(signal.SIGUSR1) or logprobs(*given)
        )
        project.train("broken")
    assert project.checkpoint("broken").progress.tokens == project.metrics("unbroken")[0]["train_tokens"]
    project.train("broken")
    project.assert_same_run("broken", "unbroken")


def test_a_failure_at_each_write_is_reported_and_made_good(project, monkeypatch):
    keys = "train.epochs=2", "train.keep_epochs=true", "data.test=valid.txt", "train.epoch_words=100"
    project.train("unbroken", *keys)
    replace = Path.replace
    for failing in itertools.count():
        name, writes = f"broken{failing}", itertools.count()

        def failing_replace(source, target, name=name, writes=writes, failing=failing):
            if target.parent.resolve().name == name and next(writes) == failing:
                raise OSError(28, os.strerror(28))
            return replace(source, target)

        monkeypatch.setattr(Path, "replace", failing_replace)
        try:
            project.train(name, *keys)
            break
        except RnnlmError as error:
            assert (error.exit_status, "No space left" in str(error)) == (1, True)
        project.train(name, *keys)
        project.assert_same_run(name, "unbroken")
    assert failing >= 10


def test_killing_real_processes_at_any_moment(project):
    keys = "data.mode=stream", "train.checkpoint_seconds=0", "train.average_after=2"
    directory, chance = project.path / "killed", random.Random()
    checkpoint = directory / "checkpoint.safetensors"
    cut_writes = kills = 0
    while kills < 4 or not cut_writes:
        assert kills < 30
        before = checkpoint.read_bytes() if checkpoint.exists() else None
        with started(project.command("killed", *keys, ENDLESS), stderr=subprocess.DEVNULL) as process:
            wait_until(
                lambda before=before: checkpoint.exists() and checkpoint.read_bytes() != before, process
            )
            time.sleep(chance.uniform(0, 0.1))
            if kills % 2 or kills > 3:
                wait_until(lambda: any(directory.glob(".*.partial")), process)
        kills += 1
        cut_writes += any(directory.glob(".*.partial"))
        if (directory / "best.safetensors").exists():
            SavedModel.read(directory)
    last = project.next_epoch("killed")
    continued = run(project.command("killed", *keys, last))
    assert (continued.returncode, continued.stdout) == (
        0,
        epoch_lines(project.train("unbroken", *keys, last)),
    )
    project.assert_same_run("killed", "unbroken")


def test_a_finished_run_is_reprinted_and_can_be_extended(project):
    first, announced = project.train("run", "train.epochs=2"), []
    before = project.files("run")
    assert project.train("run", "train.epochs=2", on_epoch=announced.append) == first == announced
    assert project.files("run") == before
    project.train("run")
    project.train("unbroken")
    project.assert_same_run("run", "unbroken")


def test_what_may_change(project, monkeypatch):
    project.train("run", "train.epochs=1")
    (project.path / "run").rename(project.path / "moved")
    (project.path / "train.txt").rename(project.path / "renamed.txt")
    monkeypatch.setattr(
        resolve, "choose_defaults", lambda *_: {"train.clip": 1e-3, "train.average_share": 0.7}
    )
    free = (
        "data.train=renamed.txt",
        "train.log_words=7",
        "train.checkpoint_seconds=1",
        "train.max_seconds=1e6",
    )
    train(load_config(project.path / "moved", [*free, "train.epochs=3"]))
    monkeypatch.undo()
    project.train("unbroken", "data.train=renamed.txt")
    project.assert_same_run("moved", "unbroken")


def test_a_run_continues_exactly_in_int16_and_may_change_its_precision(project):
    for epochs in (1, 2):
        project.train("run", "precision=int16", f"train.epochs={epochs}")
    project.train("unbroken", "precision=int16", "train.epochs=2")
    project.assert_same_run("run", "unbroken")
    project.train("run", "precision=float32", "train.epochs=3")
    assert len(project.metrics("run")) == 3


def test_what_may_not_change(project):
    (project.path / "words").write_text("".join(f"w{number}\n" for number in range(20)))
    keys = "data.vocab=words", "train.schedule=linear", "train.epochs=2"
    project.train("run", *keys)
    before = project.files("run")
    changes = "seed=2", "train.lrate=1", "model.dropout=0.2", "data.mode=stream", "train.epochs=3"
    for change in (*changes, "data.train=['train.txt', 'train.txt']"):
        with pytest.raises(InputError, match=f"cannot continue.*{change.partition('=')[0]}"):
            project.train("run", *keys, change)
    for path in (project.path / name for name in ("train.txt", "valid.txt", "words")):
        text = path.read_text()
        path.write_text(text.replace("w1", "w9", 1))
        with pytest.raises(InputError, match=f"cannot continue.*{path}"):
            project.train("run", *keys)
        path.write_text(text)
    assert project.files("run") == before


def test_epochs_cannot_fall_below_those_done(project):
    project.train("run")
    with pytest.raises(InputError, match=r"train\.epochs is 2, and it has reached epoch 3"):
        project.train("run", "train.epochs=2")


def test_a_bad_checkpoint_is_named_and_left_alone(project):
    project.train("run", "train.epochs=1")
    path = project.path / "run/checkpoint.safetensors"
    whole = path.read_bytes()
    write_tensors(
        path, Header(kind="checkpoint", version=FORMAT_VERSION + 1), project.checkpoint("run").vocabulary, {}
    )
    newer, model = path.read_bytes(), project.files("run")["best.safetensors"]
    for content, reason in (
        (whole[:-9], "cut short"),
        (newer, "upgrade"),
        (model, "not an rnnlm checkpoint"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{path}.*{reason}"):
            project.train("run")
        assert path.read_bytes() == content
    path.unlink()
    with pytest.raises(InputError, match=r"best\.safetensors but no checkpoint"):
        project.train("run")


@pytest.mark.parametrize("version", [*range(1, FORMAT_VERSION + 1), "2-adam"])
def test_files_of_each_format_still_open(tmp_path, version):
    """The fixture was stopped inside its second epoch. Never write it again: add one for each new format.

    "2-adam" has Adam with an L2 penalty from version 0.4, which also saved the steps that rows had missed.
    """
    shutil.copytree(FIXTURES / f"format-{version}", tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "unbroken.json").read_text())
    data = f"data.dir={tmp_path}"
    frozen = (
        f"out={tmp_path / 'new'}",
        f"train.init_from={tmp_path / 'run'}",
        "train.lrate=0",
        "train.epochs=1",
    )
    assert train(load_config(tmp_path / "run", [data, *frozen]))[0].val_ppl == pytest.approx(
        expected[0], 1e-4
    )
    continued = train(load_config(tmp_path / "run", [data]))
    assert [result.val_ppl for result in continued] == pytest.approx(expected, rel=1e-3)

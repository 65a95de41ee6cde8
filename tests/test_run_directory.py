"""Damaged files, and everything that might write over a run's."""

import errno
import fcntl
import random
import shutil

import numpy as np
import pytest
from runs import Project
from tiny_models import run as run_command
from tiny_models import tiny_model

import rnnlm
from rnnlm import files
from rnnlm.config.parse import load_config
from rnnlm.errors import InputError, RnnlmError, Stopped
from rnnlm.model import file as model_file
from rnnlm.model.file import SavedModel
from rnnlm.trainer import train
from rnnlm.training import checkpointer, run_directory
from rnnlm.training.run_directory import RunDirectory


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def flip(path, position=-1, bit=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1 << bit
    path.write_bytes(content)


def test_no_flipped_bit_changes_a_model_unseen(tmp_path):
    path, saved, chance = tmp_path / "model", tiny_model(), random.Random(0)
    saved.save(path)
    size, refused = path.stat().st_size, 0
    for _ in range(400):
        position, bit = chance.randrange(size), chance.randrange(8)
        flip(path, position, bit)
        try:
            # Such as in the padding, or in the checksum's own name.
            np.testing.assert_equal(SavedModel.read(path).tensors, saved.tensors)
        except InputError as error:
            refused += str(path) in str(error)
        flip(path, position, bit)
    assert refused > 390


def test_a_damaged_checkpoint_is_refused_with_the_way_out(project):
    project.train("run", "train.epochs=1")
    flip(project.path / "run/checkpoint.safetensors")
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged.*init_from.*best\.safetensors"):
        project.train("run")


def test_a_damaged_best_model_is_made_again(project):
    project.train("run")
    before = project.files("run")
    flip(project.path / "run/best.safetensors")
    with pytest.raises(InputError, match=r"best\.safetensors is damaged"):
        rnnlm.load(project.path / "run")
    project.train("run")
    assert project.files("run") == before


def test_a_vocabulary_too_long_for_the_header_is_a_tensor(project, monkeypatch):
    project.train("short")
    monkeypatch.setattr(model_file, "LONGEST_VOCABULARY_IN_HEADER", 10)
    for epochs in (1, 3):
        project.train("long", f"train.epochs={epochs}")
    assert project.metrics("long") == project.metrics("short")
    assert b'\\"vocabulary\\":null' in project.files("long")["best.safetensors"]
    assert (
        SavedModel.read(project.path / "long").vocabulary.words
        == project.checkpoint("short").vocabulary.words
    )


def test_a_large_model_is_saved_from_where_it_lies(project, monkeypatch):
    project.train("copied", "train.checkpoint_seconds=0")
    monkeypatch.setattr(checkpointer, "MOST_PARAMETERS_COPIED", 0)
    project.train("in place", "train.checkpoint_seconds=0")
    project.assert_same_run("in place", "copied")


def test_a_run_stopped_in_its_first_epoch_leaves_a_model(project):
    with pytest.raises(Stopped):
        project.train("run", "train.max_seconds=1e-9")
    assert rnnlm.load(project.path / "run", device="cpu").perplexity(project.path / "valid.txt").ppl < 40


def test_a_finished_run_needs_no_checkpoint(project):
    first = project.train("run", "data.test=valid.txt")
    (project.path / "run/checkpoint.safetensors").unlink()
    before = project.files("run")
    assert project.train("run", "data.test=valid.txt") == first
    assert project.files("run") == before
    with pytest.raises(InputError, match=r"no checkpoint.*init_from"):
        project.train("run", "train.epochs=4")
    with pytest.raises(InputError, match=r"train\.lrate has changed"):
        project.train("run", "train.lrate=1")
    (project.path / "train.txt").write_text("w1 w2\n")
    with pytest.raises(InputError, match="differs from the file"):
        project.train("run")


def test_patience_may_be_added(project):
    project.train("run", "train.epochs=2", "train.lrate=0")
    assert len(project.train("run", "train.epochs=9", "train.lrate=0", "train.patience=2")) == 3


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "best.safetensors", "vocab.txt", "config.toml"])
def test_no_command_writes_over_a_runs_file(project, name):
    for each in ("run", "other"):
        project.train(each, "train.epochs=1")
    before, out = project.files("run"), project.path / "run" / name
    for command in (("export", "--model", project.path / "other"), ("vocab", project.path / "train.txt")):
        with pytest.raises(InputError, match="belongs to the run"):
            run_command(*command, "--out", out)
    assert project.files("run") == before


def test_a_copied_config_leaves_the_folders_own_files(project):
    project.train("run", "train.epochs=1")
    folder = project.path / "copy"
    folder.mkdir()
    shutil.copy(project.path / "run/config.toml", folder)
    for name, message in (("vocab.txt", "would overwrite"), ("test.json", "no checkpoint")):
        (folder / name).write_text("mine\n")
        before = project.files("copy")
        with pytest.raises(InputError, match=message):
            train(load_config(folder))
        assert project.files("copy") == before | {".lock": b""}
        (folder / name).unlink()
    train(load_config(folder))
    project.assert_same_run("copy", "run")


def test_a_job_follows_its_directory_when_that_is_moved(project):
    def move(result):
        if result.epoch == 1:
            (project.path / "run").rename(project.path / "moved")
            project.train("run", "seed=2", "train.epochs=1")

    project.train("run", on_epoch=move)
    project.train("unbroken")
    project.train("next", "seed=2", "train.epochs=1")
    project.assert_same_run("moved", "unbroken")
    project.assert_same_run("run", "next")


def test_a_move_in_the_middle_of_a_write_leaves_nothing_behind(project, monkeypatch):
    sync = files._sync

    def move_first(path):
        if "checkpoint" in path.name and not (project.path / "moved").exists():
            (project.path / "run").rename(project.path / "moved")
            (project.path / "run").mkdir()
        sync(path)

    monkeypatch.setattr(files, "_sync", move_first)
    project.train("run")
    project.train("unbroken")
    project.assert_same_run("moved", "unbroken")
    assert project.files("run") == {}


def test_without_flock_a_living_job_holds_the_directory_and_a_killed_one_does_not(project, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no flock here")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(run_directory, "LEASE_SECONDS", 1.5)
    lease = project.path / "run" / run_directory.LEASE
    with RunDirectory(project.path / "run").claimed():
        left_by_a_kill = lease.read_bytes()
        with pytest.raises(RnnlmError, match="in use by another job"):
            project.train("run")
    lease.write_bytes(left_by_a_kill)
    assert len(project.train("run")) == 3

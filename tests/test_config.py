import subprocess
import sys
from pathlib import Path

import pytest

from rnnlm.config import parse as config_file
from rnnlm.config.data_files import data_path, require_data, training_files
from rnnlm.config.parse import (
    config_to_toml,
    load_config,
    recipe_names,
)
from rnnlm.errors import InputError

MINIMAL = '[data]\ntrain = "train.txt"\nvalid = "valid.txt"\n'
LAYERS = """
[[model.layers]]
name = "rnn"
type = "tanh"
size = 8
inputs = ["words"]
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.fixture
def load(tmp_path):
    def run(*overrides, text=MINIMAL):
        (tmp_path / "mine.toml").write_bytes(text.encode())
        return load_config("../mine.toml", overrides)

    return run


def start_run(config):
    Path(config.out).mkdir(parents=True, exist_ok=True)
    Path(config.out, "config.toml").write_text(config_to_toml(config))
    return Path(config.out, "config.toml")


def test_paths_follow_the_file_or_the_current_directory(load, tmp_path):
    assert (load().out, load().data.dir) == (str(tmp_path / "runs/mine"), str(tmp_path))
    config = load("out=2024", "data.dir=d", "data.valid=v", "train.init_from=m", "model.cell=gru")
    assert (config.out, config.train.init_from) == (str(tmp_path / "cwd/2024"), str(tmp_path / "cwd/m"))
    assert data_path(config, config.data.valid) == tmp_path / "cwd/d/v"


def test_home_and_variables(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PART", "a")
    config = load("out=~/${PART}", "data.train=['${PART}.txt', '$PART']")
    assert (config.out, config.data.train) == (str(tmp_path / "a"), ("a.txt", "$PART"))


def test_overrides_take_toml_or_plain_strings(load):
    config = load("train.lrate=10", "model.hidden=[3, 4]", "model.cell=gru", "train.epoch_words=1e6")
    assert (config.train.lrate, config.model.hidden, config.model.cell) == (10.0, (3, 4), "gru")
    assert config.train.epoch_words == 1_000_000


def test_windows_files(load):
    assert load(text="\ufeff" + MINIMAL.replace("\n", "\r\n")) == load()


@pytest.mark.parametrize(
    ("override", "text", "message"),
    [
        ("train.lrat=1", MINIMAL, r"--set: unknown key train.lrat; did you mean train.lrate\?"),
        ("epochs=1", MINIMAL, "did you mean train.epochs"),
        ("train.seed=1", MINIMAL, "did you mean seed"),
        ("seed=1", MINIMAL + "[modle]\ncell = 'gru'", "mine.toml: unknown key modle.cell; .* model.cell"),
        ("seed=1", MINIMAL + LAYERS + "sise = 3", r"did you mean model.layers\[0\].size"),
        ("seed=1", MINIMAL + LAYERS.replace('name = "rnn"', ""), r"model.layers\[0\]: .*name"),
        ("model.cell=gru", MINIMAL + LAYERS, "model.cell cannot be used with model.layers"),
        ("model.cell=LSTM", MINIMAL, "model.cell = 'LSTM': expected one of .*lstm"),
        ("train.epochs=0", MINIMAL, "train.epochs = 0: expected int >= 1"),
        ("train.epochs=2.5", MINIMAL, "train.epochs"),
        ("train.lrate=nan", MINIMAL, "train.lrate"),
        ("device=gpu", MINIMAL, "cuda:N"),
        ("train=x", MINIMAL, "table"),
        ("train.lrate", MINIMAL, "KEY=VALUE"),
        ("out=", MINIMAL, "out must name"),
        ("data.train=[]", MINIMAL, "data.train must name"),
        ("out=${RNNLM_UNSET}/x", MINIMAL, "out: .*RNNLM_UNSET is not set"),
        ("data.train=x", "", "mine.toml: data.valid is missing"),
        ("seed=1", MINIMAL + "mode = stream", "mine.toml.*line 4"),
    ],
)
def test_mistakes_are_named(load, override, text, message):
    with pytest.raises(InputError, match=message):
        load(override, text=text)


def test_other_encodings_and_missing_files(tmp_path):
    for encoding in "utf-16", "utf-16-le":
        (tmp_path / "wide.toml").write_text(MINIMAL, encoding=encoding)
        with pytest.raises(InputError, match=r"wide\.toml.*UTF-8"):
            load_config(tmp_path / "wide.toml")
    with pytest.raises(InputError, match="absent is neither a config file nor a recipe"):
        load_config("absent")


@pytest.mark.parametrize("text", [MINIMAL, MINIMAL + "[model]\ninit_range = 0.1\n" + LAYERS])
def test_a_run_config_reloads_and_moves(load, tmp_path, text):
    config = load("data.dir=$${A}[1]*", "data.train=['$$${B}', '$c']", "out=$${run}", text=text)
    path = start_run(config)
    assert load_config(path) == load_config(config.out) == config
    assert config_to_toml(load_config(path)) == path.read_text()
    path.parent.rename(tmp_path / "moved")
    moved = load_config(tmp_path / "moved/config.toml")
    assert (moved.out, moved.data) == (str(tmp_path / "moved"), config.data)


def test_defaults_follow_optimiser_and_cell(load):
    for overrides, text, kind in [
        ([], MINIMAL, ("adamw", "gated")),
        (["train.optimizer=sgd"], MINIMAL, ("sgd", "gated")),
        (["train.optimizer=sgd", "model.cell=relu"], MINIMAL, ("sgd", "elman")),
        (["train.optimizer=sgd"], MINIMAL + LAYERS, ("sgd", "elman")),
    ]:
        train = load(*overrides, text=text).train
        assert (train.lrate, train.clip, train.weight_decay) == config_file.OPTIMIZER_DEFAULTS[kind]


def test_a_run_keeps_the_defaults_it_started_with(load, monkeypatch):
    started = load("train.clip=7", "train.patience=3")
    start_run(started)
    monkeypatch.setitem(config_file.OPTIMIZER_DEFAULTS, ("adamw", "gated"), (0.123, 4.0, 0.0))
    for _ in range(2):
        continued = load("train.clip=7", "train.patience=3")
        assert continued == started
        start_run(continued)
    assert (load().train.lrate, load().train.clip, load().train.patience) == (started.train.lrate, 4.0, None)
    assert load("out=fresh").train.lrate == 0.123
    assert load("train.optimizer=sgd").train.lrate == config_file.OPTIMIZER_DEFAULTS["sgd", "gated"][0]


def test_training_files(load, tmp_path):
    directory = tmp_path / "d[1]"
    (directory / "sub.txt").mkdir(parents=True)
    for name in "b.txt", "a.txt", "x[0]":
        (directory / name).touch()
    config = load("data.dir=../d[1]", "data.train=['x[0]', '*.txt']")
    assert training_files(config) == [directory / name for name in ("x[0]", "a.txt", "b.txt")]
    with pytest.raises(InputError, match=r"data.valid: .*valid\.txt"):
        require_data(config)
    with pytest.raises(InputError, match=r"data.train: .*\*\.gz"):
        training_files(load("data.train=*.gz"))


def test_recipes_are_relative_to_the_current_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(config_file, "RECIPES", tmp_path)
    (tmp_path / "ptb-x.toml").write_text(
        '[data]\ndir="data/ptb"\ntrain="ptb.train.txt"\nvalid="ptb.valid.txt"'
    )
    assert recipe_names() == ["ptb-x"]
    assert load_config("ptb-x").out == str(tmp_path / "cwd/runs/ptb-x")
    with pytest.raises(InputError, match="`rnnlm data ptb` gets"):
        require_data(load_config("ptb-x"))


def test_loading_a_config_does_not_import_numpy():
    script = "import sys, rnnlm.config.parse; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0

import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from rnnlm.config import defaults, parse, record
from rnnlm.config.data_files import data_path, require_data, training_files
from rnnlm.config.defaults import TextSize
from rnnlm.config.keys import config_values
from rnnlm.config.parse import load_config, recipe_names
from rnnlm.config.record import Record
from rnnlm.config.resolve import resolve_continued_run, resolve_new_run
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


PTB = TextSize(929_589, 73_760, 10_000, "word")


def resolved(config, text=PTB):
    return resolve_new_run(config, text, {}, {})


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
    started, path = resolved(config), Path(config.out, "config.toml")
    path.parent.mkdir()
    path.write_text(started.to_toml())
    assert load_config(path) == load_config(config.out)
    assert resolved(load_config(path), TextSize(50, 5, 9, "word")).config() == started.config()
    assert resolve_continued_run(load_config(path), PTB, Record.read(path)).to_toml() == path.read_text()
    path.parent.rename(tmp_path / "moved")
    moved = load_config(tmp_path / "moved/config.toml")
    assert (moved.out, moved.data) == (str(tmp_path / "moved"), config.data)


def test_parsing_fills_in_no_model_or_training_key(load):
    assert {key for key in config_values(load("train.clip=2")) if key.startswith(("model", "train"))} == {
        "train.clip"
    }


def test_sgd_has_fixed_defaults_that_follow_the_cell(load):
    for overrides, text, lrate in [
        ([], MINIMAL, 20),
        (["model.cell=relu"], MINIMAL, 2),
        ([], MINIMAL + LAYERS, 2),
    ]:
        config = load("train.optimizer=sgd", *overrides, text=text)
        small, large = (
            resolved(config, TextSize(size, 1000, 90_000, "word")).config() for size in (10**4, 10**9)
        )
        assert small == large
        train = small.train
        assert (train.lrate, train.clip, train.weight_decay, train.epochs, train.batch_size) == (
            lrate,
            0.25,
            0,
            15,
            32,
        )
        assert (small.model.output, train.average_share, train.patience) == ("softmax", 0, None)


@pytest.mark.parametrize("unit", ["word", "char", "byte", "sentencepiece"])
def test_defaults_follow_the_text(load, unit):
    sizes = [3, 500, 10**4, 10**6, 10**7, 10**8, 10**9, 10**11]
    configs = [resolved(load(), TextSize(size, 1000, min(size, 500_000), unit)).config() for size in sizes]
    for smaller, larger in itertools.pairwise(configs):
        assert (
            smaller.model.hidden <= larger.model.hidden
            and smaller.train.batch_size <= larger.train.batch_size
        )
    assert [configs[0].model.output, configs[-1].model.output] == ["softmax", "sampled"]
    assert configs[0].train.epoch_words is None and configs[-1].train.epoch_words < 10**8
    assert {config.train.schedule for config in configs} == {"halve"}


@pytest.mark.parametrize(
    ("tokens", "unit", "normed"),
    [(40_000, "word", True), (10**6, "word", False), (10**6, "char", True), (10**7, "word", True)],
)
def test_a_text_that_overfits_gets_no_layer_norm_and_a_longer_second_moment(load, tokens, unit, normed):
    config = resolved(load(), TextSize(tokens, 1000, 5000, unit)).config()
    assert (config.model.layer_norm, config.train.betas) == (normed, (0.9, 0.99) if normed else (0.5, 0.999))


@pytest.mark.parametrize(
    ("words", "unseen", "decay"),
    [(500, 0, 0.1), (15_000, 0, 0.1), (62_500, 0, 0.2), (900_000, 0, 0.3), (900_000, 837_500, 0.2)],
)
def test_weight_decay_rises_with_the_texts_rare_words(load, words, unseen, decay):
    text = TextSize(10**6, 1000, words, "word", unseen)
    assert resolved(load(), text).config().train.weight_decay == decay
    assert resolved(load("train.weight_decay=0.07"), text).config().train.weight_decay == 0.07


def test_adapting_is_gentler_and_longer(load):
    text = TextSize(50_000, 1000, 80_000, "word")
    new, adapted = (resolved(load(*keys), text).config().train for keys in ([], ["train.init_from=general"]))
    assert (adapted.lrate, adapted.epochs) == (0.001, 20)
    assert new.lrate > adapted.lrate and new.epochs < adapted.epochs


@pytest.mark.parametrize("key", ["epochs=3", "patience=3", "average_after=3", "schedule=decay"])
def test_keys_that_count_epochs_count_passes(load, key):
    train = resolved(load(f"train.{key}"), TextSize(10**9, 1000, 10**5, "word")).config().train
    assert train.epoch_words is None
    assert key != "epochs=3" or (train.epochs, train.patience) == (3, None)


def test_a_run_keeps_the_defaults_it_started_with(load, monkeypatch):
    started = resolved(load("train.clip=7", "train.max_seconds=5"))
    monkeypatch.setattr(defaults, "_WORD_RECIPES", defaults._CHARACTER_RECIPES)
    assert resolved(load()).values["model.embedding"] != started.values["model.embedding"]
    continued = resolve_continued_run(load("train.clip=7"), PTB, started)
    assert continued.values == started.values | {"train.max_seconds": None}
    with pytest.raises(InputError, match=r"train\.clip has changed from 7.0 to 0.5"):
        resolve_continued_run(load(), PTB, continued)
    extended = resolve_continued_run(load("train.clip=7", "train.epochs=99"), PTB, continued)
    assert (started.values["train.patience"], extended.values["train.patience"]) == (2, None)


def test_a_stored_run_outlives_new_renamed_and_removed_keys(load, monkeypatch):
    started = resolved(load("train.clip=7"))
    stored = started.values | {"train.max_norm": 7, "train.gone": True}
    del stored["train.clip"], stored["train.shuffle"]
    monkeypatch.setitem(record.RENAMED_KEYS, "train.max_norm", "train.clip")
    before = Record.from_stored(stored, list(started.defaulted - {"train.shuffle"}), {})
    assert resolve_continued_run(load("train.clip=7"), PTB, before).config() == started.config()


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
    monkeypatch.setattr(parse, "RECIPES", tmp_path)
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

import pytest
from click.testing import CliRunner
from runs import Project

from rnnlm.commands.info import command
from rnnlm.config.parse import recipe_names
from rnnlm.errors import InputError


def info(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def test_a_config_shows_the_model_that_it_trains(tmp_path):
    project = Project(tmp_path)
    planned = info("--config", project.config_file).stdout
    assert not (tmp_path / "runs").exists()
    project.train("run", "train.epochs=1")
    assert planned == info("--model", tmp_path / "run").stdout
    rows = [line.split() for line in planned.splitlines()]
    assert ["rnn0", "lstm", "embedding_dropout", "16", "2,112"] in rows
    assert ["rnn0.weight_ih", "[64,", "16]"] in rows
    assert ["Parameters:", f"{32 * 16 + 2112 + 32:,}"] in rows
    assert (
        "[32, 16]" in planned
        and "[32, 16]" not in info("--config", project.config_file, "--set", "model.embedding=4").stdout
    )


def test_devices_and_recipes(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    first_words = [line.split()[0] for line in info().stdout.splitlines()]
    assert first_words == ["Devices:", "cpu", "Recipes:", *recipe_names()]


def test_bad_usage(tmp_path):
    assert info("--model", "a", "--config", "b").exit_code == info("--set", "seed=1").exit_code == 2
    (tmp_path / "model").write_text("not a model")
    with pytest.raises(InputError, match="not an rnnlm model"):
        info("--model", tmp_path / "model")

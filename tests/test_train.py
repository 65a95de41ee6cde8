import json
import logging
import math
import re
import threading

import numpy as np
import pytest
from msgspec import structs
from runs import Project

import rnnlm
from rnnlm.config import DataConfig, ModelConfig, TrainConfig
from rnnlm.errors import InputError, RnnlmError
from rnnlm.evaluation.perplexity import perplexity
from rnnlm.model.file import SavedModel
from rnnlm.trainer import TrainStep
from rnnlm.training.checkpointer import Writer
from rnnlm.training.loss import TrainingLoss
from rnnlm.training.setup import plan_new_run


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def steps(monkeypatch):
    """The arguments of every training step."""
    taken, step = [], TrainStep.__call__

    def recording(self, *arguments):
        taken.append(arguments)
        step(self, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", recording)
    return taken


def count_tokens(path):
    return sum(len(line.split()) + 1 for line in path.read_text().splitlines())


@pytest.mark.parametrize(
    "setting", ["data.mode=sentence", "data.mode=stream", "model.output=class", "model.output=sampled"]
)
def test_learns_and_counts_every_token(project, setting):
    sizes = "model.classes=5", "model.samples=8"
    results = project.train("run", setting, *sizes, "data.test=valid.txt")
    assert [result.epoch for result in results] == [1, 2, 3]
    assert results[-1].val_ppl < 0.6 * results[0].train_ppl
    assert {result.train_tokens for result in results} == {count_tokens(project.path / "train.txt")}
    assert {result.val_tokens for result in results} == {count_tokens(project.path / "valid.txt")}
    assert [line["val_ppl"] for line in project.metrics("run")] == [result.val_ppl for result in results]
    test = json.loads(project.files("run")["test.json"])
    assert list(test) == ["file", "sentences", "words", "oovs", "tokens", "logprob", "ppl", "ppl_known"]
    assert test["ppl"] == pytest.approx(min(result.val_ppl for result in results), rel=1e-5)
    words = SavedModel.read(project.path / "run").vocabulary.words
    assert project.files("run")["vocab.txt"].decode().splitlines() == list(words)


def test_a_text_smaller_than_a_batch(project):
    (project.path / "train.txt").write_text("a b\n")
    (project.path / "valid.txt").write_text("b a\n")
    for mode in ("sentence", "stream"):
        assert [result.train_tokens for result in project.train(mode, f"data.mode={mode}")] == [3, 3, 3]


def test_a_worse_epoch_halves_the_rate_and_leaves_the_best_model(project):
    lines = (project.path / "valid.txt").read_text().splitlines()
    (project.path / "valid.txt").write_text("".join(" ".join(line.split()[::-1]) + "\n" for line in lines))
    results = project.train("run", "train.epochs=9", "train.patience=2", "train.keep_epochs=true")
    assert [result.lrate for result in results] == [0.02, 0.02, 0.01]
    files = project.files("run")
    assert files["best.safetensors"] == files["epoch-1.safetensors"] != files["epoch-3.safetensors"]
    assert len(project.train("run", "train.epochs=20", "train.patience=2")) == 3


def test_the_steps_follow_warm_up_and_the_linear_fall(project, steps):
    results = project.train("run", "train.schedule=linear", "train.decay_share=0.5", "train.warmup_steps=4")
    tokens, rates = np.array([(batch.tokens, rate) for batch, rate, _ in steps]).T
    left = 1 - (tokens.cumsum() - tokens) / tokens.sum()
    ramp = np.minimum(np.arange(1, len(steps) + 1) / 4, 1)
    np.testing.assert_allclose(rates, 0.02 * ramp * np.minimum(left / 0.5, 1))
    assert [result.lrate for result in results] == pytest.approx([0.02, 0.02, 0.02 * 2 / 3])


def test_the_average_is_what_is_validated_and_saved(project):
    plain = project.train("plain", "train.schedule=constant", "train.average_share=0")
    keys = "train.schedule=constant", "train.average_after=1", "data.test=valid.txt"
    averaged = project.train("averaged", *keys)
    assert [result.train_ppl for result in averaged] == pytest.approx([result.train_ppl for result in plain])
    assert averaged[0].val_ppl == pytest.approx(plain[0].val_ppl)
    assert averaged[2].val_ppl != pytest.approx(plain[2].val_ppl)
    assert json.loads(project.files("averaged")["test.json"])["ppl"] == pytest.approx(averaged[2].val_ppl)


def test_short_epochs_carry_on_through_the_passes(project):
    keys = "data.mode=stream", "train.schedule=constant"
    whole = project.train("whole", *keys, "train.epochs=2")
    tokens = 2 * whole[0].train_tokens
    project.train("one", *keys, "train.epochs=1", f"train.epoch_words={tokens}")
    project.train(
        "steps",
        *keys,
        f"train.epochs={project.checkpoint('whole').arrays['steps'][0]}",
        "train.epoch_words=1",
    )
    for name in ("one", "steps"):
        assert sum(line["train_tokens"] for line in project.metrics(name)) == tokens
        assert project.metrics(name)[-1]["val_ppl"] == whole[-1].val_ppl


def test_each_pass_is_shuffled_unless_that_is_turned_off(project, steps):
    for shuffle in ("true", "false"):
        steps.clear()
        project.train(shuffle, f"train.shuffle={shuffle}", "train.epochs=2")
        starts = [batch for batch, *_ in steps if not batch.keep[0].any()]
        same_order = any(np.array_equal(starts[0][2], later[2]) for later in starts[1:])
        assert same_order == (shuffle == "false")


def test_a_config_built_in_python_trains_as_its_file_does(project):
    config = rnnlm.Config(
        out=project.path / "built",
        device="cpu",
        precision="float32",
        threads=1,
        data=DataConfig(dir=str(project.path), train="train.txt", valid="valid.txt"),
        model=ModelConfig(embedding=16, hidden=[16], dropout=0.1, layer_norm=False),
        train=TrainConfig(
            epochs=3, batch_size=5, bptt=8, lrate=np.float64(0.02), warmup_steps=0, weight_decay=0.1
        ),
    )
    rnnlm.train(config)
    project.train("file")
    project.assert_same_run("built", "file")
    assert project.checkpoint("built").record.values["train.clip"] == 0.5
    with pytest.raises(InputError, match=r"train\.epochs = 0"):
        rnnlm.train(structs.replace(config, train=TrainConfig(epochs=0)))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_only_adamw_starts_from_the_unigram_model(project, optimizer):
    plan = plan_new_run(project.config("run", f"train.optimizer={optimizer}"))
    counts = np.maximum(plan.vocabulary.counts, 1)
    expected = np.log(counts / counts.sum()) * (optimizer == "adamw")
    np.testing.assert_allclose(plan.take_starting_weights()["output.bias"], expected, rtol=1e-6)


def test_characters_report_bits_and_per_word_perplexity(project, caplog):
    with caplog.at_level(logging.INFO, "rnnlm"):
        project.train("run", "data.unit=char", "train.epochs=1", "data.test=valid.txt")
    (line,), test = project.metrics("run"), json.loads(project.files("run")["test.json"])
    assert line["val_bits_per_character"] == pytest.approx(math.log2(line["val_ppl"]))
    assert line["val_ppl_word"] == pytest.approx(test["ppl_word"], rel=1e-4)
    assert f"{line['val_bits_per_character']:.4f} bits per character" in caplog.text


def test_divergence_leaves_the_best_model(project, monkeypatch):
    project.train("run", "train.epochs=1")
    before, step = project.files("run"), TrainStep.__call__
    monkeypatch.setattr(TrainStep, "__call__", lambda self, batch, *_: step(self, batch, math.nan))
    with pytest.raises(RnnlmError, match=r"diverged.*lower train\.lrate") as failure:
        project.train("run", "train.checkpoint_seconds=0")
    assert failure.value.exit_status == 1
    for name in ("best.safetensors", "checkpoint.safetensors", "metrics.jsonl"):
        assert project.files("run")[name] == before[name]


def test_a_huge_perplexity_is_still_a_number(project):
    assert math.isfinite(perplexity(-1e30, 1))
    project.train("run", "train.lrate=1000", "train.weight_decay=0", "train.epochs=1")
    assert 1e100 < project.metrics("run")[0]["val_ppl"] < math.inf


def test_the_log(project, caplog):
    (project.path / "valid.txt").write_text("w1 w2 never-seen\n")
    with caplog.at_level(logging.INFO, "rnnlm"):
        project.train("run", "train.log_words=400", "train.epochs=1", profile=True)
    timers = r"words: log probability per word -\d\.\d+, [\d,]+ words/s; reading .* s, network .* s, updating"
    assert len(re.findall(timers, caplog.text)) == count_tokens(project.path / "train.txt") // 400
    assert re.search(r"epoch 1 of 1, .*; \d\d:\d\d left", caplog.text)
    assert 'Chosen: model.output="softmax"' in caplog.text
    for expected in ("precision: float32", "1 OOVs (33.33%)", "epoch 1 took", "Total time", "operation"):
        assert expected in caplog.text


def test_the_loop_seldom_waits_for_the_device(project, steps, monkeypatch):
    tallies, tally = [], TrainingLoss.mean_logprob
    monkeypatch.setattr("rnnlm.training.checkpointer.POLL_SECONDS", 1e6)
    monkeypatch.setattr(TrainingLoss, "mean_logprob", lambda self: tallies.append(len(steps)) or tally(self))
    project.train("run", "train.epochs=1")
    assert tallies == [1, len(steps)]


def test_a_model_too_large_for_memory_is_refused(project):
    with pytest.raises(InputError, match=r"GiB of memory.*lower model\.hidden"):
        project.train("run", "model.hidden=5000000")


def test_a_newer_save_supersedes_only_what_it_covers():
    writer, begun, release, written = Writer(), threading.Event(), threading.Event(), []
    writer.submit(lambda: (begun.set(), release.wait()), frozenset(["checkpoint"]))
    begun.wait()
    for number, models in enumerate([["best"], [], ["best"], [], []]):
        writer.submit(lambda number=number: written.append(number), frozenset(["checkpoint", *models]))
    release.set()
    writer.flush()
    assert written == [2, 4]


def test_a_failed_save_stops_the_later_ones():
    writer, release, written = Writer(), threading.Event(), []
    writer.submit(lambda: release.wait() / 0, frozenset("a"))
    writer.submit(lambda: written.append("b"), frozenset("b"))
    release.set()
    with pytest.raises(ZeroDivisionError):
        writer.flush()
    assert not written

"""train.init_from."""

import shutil
import tomllib

import numpy as np
import pytest
from runs import DATA, Project, generate_text

import rnnlm
from rnnlm.config.parse import load_config
from rnnlm.errors import InputError
from rnnlm.model.file import SavedModel
from rnnlm.trainer import train

GRAPH = """
[model]
layers = [
    {name = "e", type = "embedding", size = 16, inputs = ["words"]},
    {name = "d", type = "dropout", rate = 0.1, inputs = ["e"]},
    {name = "r", type = "lstm", size = 16, inputs = ["d"]},
    {name = "out", type = "softmax", tied = true, inputs = ["r"]},
]
"""
FROZEN = "train.lrate=0", "train.epochs=1"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def start_from(project, *keys):
    """Trains a source, and returns its perplexity and the key that names it."""
    best = min(result.val_ppl for result in project.train("source", *keys))
    project.config_file.write_text(DATA)
    return best, f"train.init_from={project.path / 'source'}"


def model(project, name):
    return SavedModel.read(project.path / name)


def test_a_key_changes_only_itself(project):
    best, source = start_from(project, "model.input_dropout=0.2")
    assert project.train("same", source, *FROZEN)[0].val_ppl == pytest.approx(best)
    assert model(project, "same").graph.configs == model(project, "source").graph.configs
    keys = "model.dropout=0.5", "model.output=sampled", "model.samples=8", "model.tied=false"
    assert project.train("other", source, *FROZEN, *keys)[0].val_ppl == pytest.approx(best)
    layers = {layer.name: layer for layer in model(project, "other").graph.configs}
    assert (layers["embedding_dropout"].rate, layers["rnn0_dropout"].rate, layers["rnn0"].size) == (
        0.2,
        0.5,
        16,
    )
    assert (layers["output"].type, layers["output"].samples) == ("sampled", 8)
    with pytest.raises(InputError, match=r"init_from: rnn0\.weight_ih is \[64, 16\] in .* but \[48, 16\]"):
        project.train("gru", source, "model.cell=gru")


def test_a_key_changes_the_layers_of_a_graph_that_have_it(project):
    project.config_file.write_text(DATA + GRAPH)
    _, source = start_from(project)
    keys = source, "model.dropout=0.4", "model.output=sampled", "model.samples=8"
    project.train("run", *keys, "train.epochs=1")
    _, dropout, _, output = model(project, "run").graph.configs
    assert (dropout.rate, output.type, output.samples) == (0.4, "sampled", 8)
    assert len(train(load_config(project.path / "run", ["train.epochs=2"]))) == 2
    assert len(project.train("run", *keys)) == 3
    with pytest.raises(InputError, match=r"model\.hidden: no layer"):
        project.train("other", source, "model.hidden=5")


@pytest.mark.parametrize("output", ["softmax", "sampled", "class"])
def test_new_words_share_what_unk_had_and_counts_are_the_new_texts(project, output):
    _, source = start_from(project, f"model.output={output}", "model.samples=8", "model.classes=5")
    (project.path / "train.txt").write_text(generate_text(50, seed=3) + "w1 new new newer\n" * 4)
    project.train("run", source, *FROZEN)
    before, after = (rnnlm.load(project.path / name, device="cpu") for name in ("source", "run"))
    words = len(before.vocabulary)
    assert after.vocabulary.words == (*before.vocabulary.words, "new", "newer")
    counts = dict(zip(after.vocabulary.words, after.vocabulary.text_counts, strict=True))
    assert (counts["new"], counts["w1"]) == (8, (project.path / "train.txt").read_text().split().count("w1"))
    old, new = np.exp(before.start()[0][0]), np.exp(after.start()[0][0])
    known = np.arange(words) != before.vocabulary.unk
    np.testing.assert_allclose(new[:words][known], old[known], rtol=0.1 if output == "class" else 1e-4)
    assert new[words] == pytest.approx(2 * new[words + 1], rel=0.4)


@pytest.mark.parametrize(
    ("before", "after"), [("softmax", "class"), ("class", "softmax"), ("class", "class")]
)
def test_another_kind_of_output_starts_near_the_source(project, before, after):
    best, source = start_from(project, f"model.output={before}", "model.classes=5", "model.tied=false")
    keys = source, f"model.output={after}", "model.classes=7"
    assert project.train("frozen", *keys, *FROZEN)[0].val_ppl < 2 * best
    assert model(project, "frozen").graph.output.config.type == after


def test_the_source_may_move_or_go_but_not_be_another(project):
    _, source = start_from(project)
    project.train("run", source, "train.epochs=1")
    project.train("another", source, "train.epochs=1", "seed=2")
    with pytest.raises(InputError, match=r"train\.init_from has changed"):
        project.train("run", f"train.init_from={project.path / 'another'}")
    moved = (project.path / "source").rename(project.path / "moved")
    assert len(project.train("run", f"train.init_from={moved}", "train.epochs=2")) == 2
    shutil.rmtree(moved)
    assert len(project.train("run", source)) == 3


def test_inherited_words_do_not_count_as_the_new_texts_rare_words(project):
    (project.path / "train.txt").write_text(generate_text(50, seed=3) + " ".join(f"x{k}" for k in range(500)))
    _, source = start_from(project)
    (project.path / "train.txt").write_text(generate_text(400, seed=4))
    project.train("adapted", source, *FROZEN)
    project.train("alone", *FROZEN)
    adapted, alone = (
        tomllib.loads((project.path / name / "config.toml").read_text()) for name in ("adapted", "alone")
    )
    assert adapted["train"]["weight_decay"] == alone["train"]["weight_decay"] < 0.6

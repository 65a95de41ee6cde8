import os
import pathlib

import numpy as np
import pytest
from tiny_models import run

import rnnlm
from rnnlm.corpus.units import Pieces, train_sentencepiece

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")

WORDS = ["the", "market", "fell", "rose", "café"]
# The names of the three parts, the vocabulary file's tokens, and its sentence marker.
TOOLKITS = {
    "example": (("encoder", "rnn", "decoder"), [*WORDS[:2], "<eos>", *WORDS[2:]], "<eos>"),
    "icefall": (
        ("input_embedding", "rnn", "output_linear"),
        ["<blk>", "<sos/eos>", "<unk>", *WORDS],
        "<sos/eos>",
    ),
    "espnet": (("encoder", "rnn", "decoder"), ["<blank>", "<unk>", *WORDS, "<sos/eos>"], "<sos/eos>"),
}


def network(toolkit="example", cell="LSTM", tied=False, words=None, **keys):
    names, tokens, _ = TOOLKITS[toolkit]
    torch.manual_seed(0)
    words, width = words or len(tokens), keys.get("proj_size", 7)
    parts = (
        torch.nn.Embedding(words, 7),
        getattr(torch.nn, cell)(7, 7, 2, **keys),
        torch.nn.Linear(width, words),
    )
    if tied:
        parts[2].weight = parts[0].weight
    module = torch.nn.ModuleDict(zip(names, parts, strict=True))
    return (torch.nn.ModuleDict({"lm": module}) if toolkit == "espnet" else module), parts


def logprob(parts, ids):
    embedding, rnn, output = parts
    ids = torch.tensor(ids)
    return -torch.nn.functional.cross_entropy(
        output(rnn(embedding(ids[:-1]))[0]), ids[1:], reduction="sum"
    ).item()


def imported(directory, toolkit="example", *options, name="model.pt", tokens=None):
    tokens = tokens or TOOLKITS[toolkit][1]
    lines = [f"{token} {i}" if toolkit == "icefall" else token for i, token in enumerate(tokens)]
    (directory / "tokens.txt").write_text("\n".join(lines) + "\n", "utf-8")
    out = directory / "out" / "model.safetensors"
    run("import", directory / name, "--vocab", directory / "tokens.txt", "--out", out, *options)
    return rnnlm.load(out, device="cpu")


def assert_same_scores(model, parts, toolkit="example"):
    _, tokens, eos = TOOLKITS[toolkit]
    ids = [tokens.index(token) for token in (eos, *WORDS, eos)]
    assert model.encode(" ".join(WORDS)) == ids[1:-1]
    assert model.score([" ".join(WORDS)]) == pytest.approx([logprob(parts, ids)], rel=1e-5)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("toolkit", "keys"),
    [
        ("example", {}),
        ("example", {"cell": "RNN", "nonlinearity": "relu"}),
        ("example", {"bias": False}),
        ("icefall", {"tied": True}),
        ("icefall", {"proj_size": 4}),
        ("espnet", {"cell": "GRU"}),
    ],
)
def test_scores_equal_pytorchs(tmp_path, toolkit, keys):
    module, parts = network(toolkit, **keys)
    saved = module.state_dict()
    if toolkit == "icefall":
        optimizer = torch.optim.Adam(module.parameters()).state_dict()
        saved = {
            "model": saved,
            "optimizer": optimizer,
            "exp_dir": pathlib.Path("exp"),
            "loss": np.float64(1),
        }
    torch.save(saved, tmp_path / "model.pt")
    options = ("--nonlinearity", "relu") if "nonlinearity" in keys else ()
    model = imported(tmp_path, toolkit, *options)
    assert_same_scores(model, parts, toolkit)
    assert ("output.weight" in model.saved.tensors) != ("tied" in keys)


@pytest.mark.parametrize("form", ["module", "wrapped", "strided", "safetensors"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_way_of_saving(tmp_path, form, dtype):
    module, parts = network(tied=True)
    tensors, path = module.to(getattr(torch, dtype)).state_dict(), tmp_path / "model.pt"
    if form == "safetensors":
        safetensors_torch.save_model(module, path)
    elif form == "strided":  # as cuDNN's one buffer for all the weights leaves them
        torch.save({name: torch.stack([x, -x, x], -1)[..., 2] for name, x in tensors.items()}, path)
    else:
        torch.save(module if form == "module" else {f"module.{name}": x for name, x in tensors.items()}, path)
    module.float()
    assert_same_scores(imported(tmp_path), parts)


def test_the_examples_model_reads_text_as_the_example_does(tmp_path):
    module, parts = network()
    torch.save(module, tmp_path / "model.pt")
    result = imported(tmp_path).perplexity(["the market", "", "fell"])
    assert result.logprob == pytest.approx(logprob(parts, [2, 0, 1, 2, 2, 3, 2]), rel=1e-5)


def test_a_list_of_pieces_keeps_its_order(tmp_path):
    (tmp_path / "text").write_text("the market fell\nthe market rose\n")
    pieces = train_sentencepiece([tmp_path / "text"], 20)
    (tmp_path / "bpe.model").write_bytes(pieces)
    tokens = ["<blank>", "<unk>", *reversed(Pieces(pieces).inventory()), "<sos/eos>"]
    module, parts = network("espnet", words=len(tokens))
    torch.save(module.state_dict(), tmp_path / "model.pt")
    model = imported(tmp_path, "espnet", "--sentencepiece", tmp_path / "bpe.model", tokens=tokens)
    ids = [*map(tokens.index, ["<sos/eos>", *Pieces(pieces).split(["the", "market"]), "<sos/eos>"])]
    assert model.score(["the market"]) == pytest.approx([logprob(parts, ids)], rel=1e-5)


def test_no_pickled_code_runs(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    module, parts = network()
    torch.save({"model": module.state_dict(), "extra": MakesDirectory()}, tmp_path / "model.pt")
    assert_same_scores(imported(tmp_path), parts)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        ({}, {"norm.weight": (7,)}, "no place in a model for norm.weight"),
        ({}, {"rnn.weight_hh_l1": None}, "no tensor rnn.weight_hh_l1"),
        ({}, {"decoder.bias": (5,)}, r"decoder.bias has the shape \[5\]"),
        ({}, {"encoder.weight": None}, "none of encoder.weight .* decoder.bias"),
        ({"words": 9}, {}, "encoder.weight has 9 rows, but the vocabulary has 6"),
        ({"bidirectional": True}, {}, "rnn.weight_ih_l1|_reverse"),
        ({"cell": "RNN"}, {}, "rnn.weight_hh_l0 .* --nonlinearity"),
    ],
)
def test_what_cannot_be_placed_is_named(tmp_path, keys, change, message):
    tensors = network(**keys)[0].state_dict() | {
        name: shape and torch.ones(shape) for name, shape in change.items()
    }
    torch.save(tensors, tmp_path / "model.pt")
    with pytest.raises(rnnlm.InputError, match=message):
        imported(tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_file_that_is_cut_short_or_missing_is_named(tmp_path):
    path = tmp_path / "model.pt"
    with pytest.raises(rnnlm.InputError, match=r"cannot read .*model\.pt"):
        imported(tmp_path)
    for save in (torch.save, safetensors_torch.save_file):
        save(network()[0].state_dict(), path)
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(rnnlm.InputError, match=r"model\.pt is cut short"):
            imported(tmp_path)

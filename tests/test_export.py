import json
import re
from pathlib import Path

import numpy as np
import pytest
from networks import MODELS
from tiny_models import run, save_tiny_model

import rnnlm

SENTENCES = ["the market fell a", "a b c <unk>", "café café $5 the"]
PAGES = {"In PyTorch": "model-file.md", "ONNX": "decoders.md"}


def documented_code(heading):
    page = (Path(__file__).parents[1] / "docs" / PAGES[heading]).read_text(encoding="utf-8")
    return re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]


@pytest.mark.parametrize("kind", [*MODELS, MODELS["lstm"] | {"proj_size": 4}])
def test_onnxruntime_agrees_with_score_across_windows(tmp_path, kind):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, out = rnnlm.load(save_tiny_model(tmp_path, kind), device="cpu"), tmp_path / "model.onnx"
    run("export", "--model", tmp_path, "--format", "onnx", "--out", out)
    onnx.checker.check_model(out, full_check=True)
    session = onnxruntime.InferenceSession(out)
    assert json.loads(session.get_modelmeta().custom_metadata_map["vocabulary"]) == [*model.vocabulary.words]

    for sentences in (SENTENCES, SENTENCES[:1]):
        targets = np.array([[*model.encode(text), model.vocabulary.eos] for text in sentences]).T
        ports = session.get_inputs()[1:]
        state = {port.name: np.zeros((len(sentences), port.shape[1]), np.float32) for port in ports}
        windows = []
        for words in np.split(np.roll(targets, 1, axis=0), [1, 3]):
            logprobs, *ends = session.run(
                ["logprobs", *(f"{name}.next" for name in state)], {"words": words, **state}
            )
            state = dict(zip(state, ends, strict=True))
            windows.append(logprobs)
        scores = np.take_along_axis(np.concatenate(windows), targets[:, :, None], 2).sum(axis=(0, 2))
        assert scores == pytest.approx(model.score(sentences), rel=1e-5)


def test_the_model_itself_is_never_overwritten(tmp_path):
    pytest.importorskip("onnx")
    path = save_tiny_model(tmp_path)
    with pytest.raises(rnnlm.InputError, match="overwrite"):
        run("export", "--model", tmp_path, "--out", path)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("heading", "package"), [("In PyTorch", "torch"), ("ONNX", "onnxruntime")])
def test_the_documented_code_gives_the_score(tmp_path, monkeypatch, heading, package, tied):
    pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    directory = Path("runs/small")
    directory.mkdir(parents=True)
    save_tiny_model(directory, {"embedding": 7, "hidden": [9, 6], "tied": tied, "layer_norm": tied})
    if package == "onnxruntime":
        run("export", "--model", directory, "--out", "small.onnx")
    names = {}
    exec(documented_code(heading), names)
    expected = rnnlm.load(directory, device="cpu").score(["the market fell"])
    assert [float(names["logprob"])] == pytest.approx(expected, rel=1e-5)

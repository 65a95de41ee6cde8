"""The flashlight adapter, and the example that drives CTC decoders."""

import itertools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny_models import save_tiny_model

import rnnlm

EXAMPLE = Path(__file__).parents[1] / "examples/ctc/decode.py"
TOKENS = ["<pad>", "|", "A", "B", "C"]


def emissions():
    """Three words of one letter each, and no telling which letters."""
    frames = np.full((5, len(TOKENS)), -40, np.float32)
    frames[::2, 2:], frames[1::2, 1] = -np.log(3), 0
    return frames


def best_sentence(model):
    sentences = [*map(" ".join, itertools.product("abc", repeat=3))]
    return max(zip(model.score(sentences), sentences, strict=True))


@pytest.mark.parametrize("decoder", ["flashlight", "pyctcdecode"])
def test_the_model_settles_what_the_audio_leaves_open(tmp_path, monkeypatch, capsys, decoder):
    pytest.importorskip(decoder)
    _, expected = best_sentence(rnnlm.load(save_tiny_model(tmp_path, "graph"), device="cpu"))
    np.savez(tmp_path / "emissions.npz", tokens=TOKENS, first=emissions(), second=emissions())
    arguments = tmp_path / "emissions.npz", "--decoder", decoder, "--model", tmp_path, "--beam", 100
    monkeypatch.setattr(sys, "argv", ["decode.py", *map(str, arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out == f"first {expected}\nsecond {expected}\n"


def test_a_character_model_in_flashlights_decoder_without_a_lexicon(tmp_path):
    fl = pytest.importorskip("flashlight.lib.text.decoder")
    from rnnlm.flashlight import FlashlightLM

    path = save_tiny_model(tmp_path, words=["</s>", "<unk>", "<space>", "a", "b", "c"], unit="char")
    model = rnnlm.load(path, device="cpu")
    lm = FlashlightLM(model.word_scorer(units=True), ["", "<space>", "a", "b", "c"])
    search = fl.LexiconFreeDecoderOptions(100, len(TOKENS), 20, 1.0, 0.0, False, fl.CriterionType.CTC)
    frames = emissions()
    best = fl.LexiconFreeDecoder(search, lm, 1, 0, []).decode(frames.ctypes.data, *frames.shape)[0]
    logprob, expected = best_sentence(model)
    assert "".join(TOKENS[number] for number in best.tokens).lower().replace("|", " ").strip() == expected
    assert best.lmScore == pytest.approx(logprob, rel=1e-5)

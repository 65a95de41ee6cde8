"""sherpa-onnx's two layouts: in onnxruntime, and in sherpa-onnx itself where that is installed."""

import itertools

import numpy as np
import pytest
from networks import MODELS
from tiny_models import WORDS, run, save_tiny_model

import rnnlm

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

SENTENCES = ["the market fell a", "", "café <unk>"]
# As in icefall, the blank is 0 and the sentence marker 1.
TOKENS = ["<blk>", *WORDS]
PROJECTED = MODELS["lstm"] | {"proj_size": 4}
# In each frame, the made-up recogniser hears these words equally well.
HEARD = [("the", "a", "b"), ("market", "c"), ("fell", "rose")]


def export(directory, layout, kind):
    keys = {"words": TOKENS, "fixed_ids": True}
    model, out = rnnlm.load(save_tiny_model(directory, kind, **keys), device="cpu"), directory / "lm.onnx"
    run("export", "--model", directory, "--format", layout, "--out", out)
    onnx.checker.check_model(out, full_check=True)
    return model, out


@pytest.mark.parametrize("kind", [*MODELS, PROJECTED])
def test_the_offline_layout_gives_each_sentences_cost(tmp_path, kind):
    model, out = export(tmp_path, "sherpa-offline", kind)
    session = onnxruntime.InferenceSession(out)
    assert [port.name for port in session.get_inputs()] == ["x", "x_lens"]
    for sentences in (SENTENCES, [""]):
        ids = [*map(model.encode, sentences)]
        lengths = np.array([*map(len, ids)])
        padded = np.array([own + [0] * (lengths.max() - len(own)) for own in ids], np.int64)
        (costs,) = session.run(["nll"], {"x": padded, "x_lens": lengths})
        assert -costs == pytest.approx(model.score(sentences), rel=1e-5)


@pytest.mark.parametrize("kind", [*MODELS, PROJECTED])
def test_the_online_layout_gives_the_distribution_after_the_last_id(tmp_path, kind):
    model, out = export(tmp_path, "sherpa-online", kind)
    session = onnxruntime.InferenceSession(out)
    assert [port.name for port in session.get_inputs()] == ["x", "h0", "c0"]
    metadata = session.get_modelmeta().custom_metadata_map
    h = c = np.zeros((int(metadata["num_layers"]), 2, int(metadata["hidden_size"])), np.float32)
    logprobs, h, c = session.run(None, {"x": np.full((2, 1), int(metadata["sos_id"])), "h0": h, "c0": c})
    expected, state = model.start()
    assert logprobs == pytest.approx(expected[[0, 0]], abs=1e-5)
    logprobs, *_ = session.run(None, {"x": np.array([[3, 4], [5, 6]]), "h0": h, "c0": c})
    expected, _ = model.step([4, 6], model.step([3, 5], state[[0, 0]])[1])
    assert logprobs == pytest.approx(expected, abs=1e-5)


def test_a_model_with_ids_of_its_own_is_refused(tmp_path):
    with pytest.raises(rnnlm.InputError, match="recogniser's ids"):
        run(
            "export",
            "--model",
            save_tiny_model(tmp_path),
            "--format",
            "sherpa-online",
            "--out",
            tmp_path / "lm",
        )


def transducer(directory, online):
    """A recogniser that hears HEARD in any audio. Returns its files, as sherpa-onnx's arguments."""
    size, frames = len(TOKENS), len(HEARD)
    logits = ",".join("0.0" if token in heard else "-50.0" for heard in HEARD for token in TOKENS)
    heard = f"heard = Constant <value = float[1,{frames},{size}] {{{logits}}}> ()"
    encoders = (
        f"""(float[N,T,80] x, int64[N] lengths) => (float[1,{frames},{size}] heard, int64[1] frames)
        {{ {heard} frames = Constant <value = int64[1] {{{frames}}}> () }}""",
        f"""(float[N,T,80] x, float[1,N,1] h, float[1,N,1] c)
        => (float[1,{frames},{size}] heard, float[1,N,1] next_h, float[1,N,1] next_c)
        {{ {heard} next_h = Identity(h) next_c = Identity(c) }}""",
    )
    graphs = {
        "encoder": encoders[online],
        "decoder": f"""(int64[N,2] y) => (float[N,{size}] out) {{
        zeros = Constant <value = float[2,{size}] {{{",".join(["0.0"] * 2 * size)}}}> ()
        real = Cast <to = 1> (y) out = MatMul(real, zeros) }}""",
        "joiner": f"(float[N,{size}] a, float[N,{size}] b) => (float[N,{size}] out) {{ out = Add(a, b) }}",
    }
    metadata = {"vocab_size": size, "context_size": 2, "model_type": "lstm", "T": 9, "decode_chunk_len": 4}
    metadata |= dict.fromkeys(["num_encoder_layers", "rnn_hidden_size", "d_model"], 1)
    for name, graph in graphs.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {name} {graph}')
        onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
        onnx.save(model, directory / name)
    (directory / "tokens").write_text("".join(f"{token} {i}\n" for i, token in enumerate(TOKENS)), "utf-8")
    files = {name: str(directory / name) for name in (*graphs, "tokens")}
    return files | {"decoding_method": "modified_beam_search", "max_active_paths": 12, "lm_scale": 1.0}


@pytest.mark.parametrize("kind", [*MODELS, PROJECTED])
@pytest.mark.parametrize("online", [False, True])
def test_sherpa_onnx_chooses_the_sentence_that_the_model_likes_best(tmp_path, kind, online):
    sherpa_onnx = pytest.importorskip("sherpa_onnx")
    model, out = export(tmp_path, "sherpa-online" if online else "sherpa-offline", kind)
    recogniser = sherpa_onnx.OnlineRecognizer if online else sherpa_onnx.OfflineRecognizer
    recogniser = recogniser.from_transducer(**transducer(tmp_path, online), lm=str(out))
    stream = recogniser.create_stream()
    stream.accept_waveform(16000, np.zeros(8000, np.float32))
    recogniser.decode_stream(stream)

    (scores,) = model.score_groups([[*map(" ".join, itertools.product(*HEARD))]])
    if online:  # Shallow fusion never scores the sentence's end.
        result, best = (
            recogniser.get_result_all(stream),
            max(scores, key=lambda score: sum(score.logprobs[:-1])),
        )
        assert result.lm_probs == pytest.approx(best.logprobs[:-1], abs=1e-5)
    else:
        result, best = stream.result, max(scores, key=lambda score: score.logprob)
    assert result.tokens == [*best.units[:-1]]

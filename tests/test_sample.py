from collections import Counter

import numpy as np
import pytest
from tiny_models import WORDS, on_cpu, run, save_tiny_model, tiny_model, tiny_speller

import rnnlm
from rnnlm.decoding.sampling import Sampler

CHANCES = np.array([0.1, 0.4, 0.0, 0.2, 0.1, 0.2])


def shares(sampler, chances=CHANCES, points=900):
    with np.errstate(divide="ignore"):
        logprobs = np.log(chances, dtype=np.float32)
    drawn = [sampler.choose(logprobs, (point + 0.5) / points) for point in range(points)]
    return np.bincount(drawn, minlength=len(chances)) / points


@pytest.mark.parametrize(
    ("sampler", "odds"),
    [
        (Sampler(), CHANCES),
        (Sampler(temperature=0.5), CHANCES**2),
        (Sampler(temperature=0), [0, 1, 0, 0, 0, 0]),
        (Sampler(temperature=1e-9), [0, 1, 0, 0, 0, 0]),
        (Sampler(top_k=2), [0, 2, 0, 1, 0, 0]),
        (Sampler(top_k=99), CHANCES),
        (Sampler(top_p=0.7), [0, 2, 0, 1, 0, 1]),
        (Sampler(top_k=3, top_p=0.7), [0, 2, 0, 1, 0, 0]),
    ],
)
def test_the_shape_of_the_distribution(sampler, odds):
    assert shares(sampler) == pytest.approx(odds / np.sum(odds), abs=2e-3)


def test_words_are_found_across_blocks():
    chances = np.zeros(2000)
    chances[[0, 127, 128, 200, 1999]] = 0.2
    assert shares(Sampler(), chances) == pytest.approx(chances, abs=2e-3)


@pytest.mark.parametrize("kind", ["lstm", "tanh", "sampled-tied"])
def test_sentences_come_as_often_as_their_scores_say(tmp_path, kind):
    model = rnnlm.load(save_tiny_model(tmp_path, kind), device="cpu")
    drawn = Counter(model.sample(3000, seed=0, max_length=2))
    short = ["", *model.vocabulary.words[1:]]
    for sentence, expected in zip(short, 3000 * np.exp(model.score(short)), strict=True):
        assert abs(drawn[sentence] - expected) < 4.5 * expected**0.5 + 1


def test_a_seed_repeats_and_the_prompt_is_kept(tmp_path):
    model = rnnlm.load(save_tiny_model(tmp_path), device="cpu")
    sentences = model.sample(40, prompt="zebra the", seed=3, max_length=5)
    assert all(line.split()[:2] == ["zebra", "the"] and len(line.split()) <= 7 for line in sentences)
    assert model.sample(3, prompt="zebra the", seed=3, max_length=5) == sentences[:3]
    assert model.sample(40, prompt="zebra the", seed=4, max_length=5) != sentences
    options = "--prompt", "zebra the", "--seed", 3, "--max-length", 5, "--count", 40
    assert run("sample", "--model", tmp_path, *options).stdout.splitlines() == sentences


def test_the_prompt_conditions_what_follows(tmp_path):
    model = rnnlm.load(save_tiny_model(tmp_path, "gru"), device="cpu")
    for prompt in ("the market", "a b c", "fell"):
        logprobs, state = model.start()
        for word in model.encode(prompt):
            logprobs, state = model.step([word], state)
        likeliest = model.vocabulary.words[logprobs.argmax()]
        expected = f"{prompt} {likeliest}".removesuffix(" </s>")
        assert model.sample(prompt=prompt, temperature=0, max_length=1) == [expected]


@pytest.mark.parametrize("keys", [{"temperature": float("nan")}, {"top_k": 0}, {"top_p": 0}])
def test_bad_settings_are_refused(keys):
    with pytest.raises(rnnlm.InputError):
        Sampler(**keys)


def test_sampling_shares_no_state_with_other_calls():
    model = on_cpu(tiny_model())
    texts = []
    for text in model.sample_stream(40, Sampler(), "", 1, 20):
        model.step([3] * 32, model.start()[1][[0] * 32])
        texts.append(text)
    assert texts == model.sample(40, seed=1, max_length=20)


@pytest.mark.parametrize("unit", ["char", "byte"])
def test_a_passage_has_its_length_and_keeps_the_prompts_white_space(unit):
    model, prompt = on_cpu(tiny_speller(unit, mode="stream")), "  the\n\tmarket "
    (text,) = model.sample(prompt=prompt, length=900, seed=0)
    drawn = text.removeprefix(prompt).replace("<unk>", "?") if unit == "char" else text.removeprefix(prompt)
    assert text.startswith(prompt)
    assert len(drawn.encode(errors="surrogateescape")) == 900
    assert "\n" in drawn


@pytest.mark.parametrize("mode", ["sentence", "stream"])
def test_a_passage_carries_the_state_as_training_did(mode):
    model = on_cpu(tiny_model("gru", mode))
    after_break = [model.sample(9, prompt=f"{line}\n", length=30, seed=0) for line in ("a a a", "the fell")]
    first, second = ([text.partition("\n")[2] for text in texts] for texts in after_break)
    assert (first == second) == (mode == "sentence")
    assert all(len(text.split()) + text.count("\n") == 30 for text in first)


def test_blanks_are_never_drawn():
    model = on_cpu(tiny_model(words=[*WORDS, "<blk>"], reserved=[len(WORDS)]))
    (text,) = model.sample(length=300, seed=0)
    assert len(text.split()) + text.count("\n") == 300


def test_drawing_a_class_first_gives_the_same_words(open_tuned):
    model = rnnlm.Model(tiny_model("tanh"), open_tuned("float32"))
    from_whole_distribution = model.sample(3, seed=0, max_length=9, temperature=1 + 1e-12)
    assert model.sample(3, seed=0, max_length=9) == from_whole_distribution


def test_drawing_a_softmax_first_follows_the_mixture(open_tuned):
    model, count = rnnlm.Model(tiny_model("qrnn-mixture"), open_tuned("float32")), 600
    drawn = Counter(text or "</s>" for text in model.sample(count, seed=0, max_length=1))
    chances = np.exp(model.start()[0][0])
    for word, chance in zip(model.vocabulary.names, chances, strict=True):
        assert abs(drawn[word] - count * chance) <= 4 * (count * chance) ** 0.5 + 1, word

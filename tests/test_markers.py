"""Other tools' markers mean the same under every unit, unless a saved model learned them as words."""

import json

import pytest
from corpora import SENTENCES, corpus_in, data_in, sentencepiece_model, tokens_in, units_of

from rnnlm.corpus.training_text import open_held_out, with_classes
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError

UNITS = ["word", "char", "sentencepiece"]
CLEAN = "the <unk> cat </s> a dog"
SPELLED = [
    "the <UNK> cat <eos> a dog <eos>",
    "<S> the <Unk> cat </S> <S> a dog </S>",
    "!SENT_START the <unk> cat !sent_end a dog !SENT_END",
    "\ufeff<sos/eos> the <unk> cat <SOS/EOS> a dog <sos/eos> </s>",
]


def format_1(words, unit="word"):
    stored = {"version": 1, "unit": unit, "words": words, "counts": [1] * len(words)}
    return Vocabulary.from_json(json.dumps(stored))


@pytest.mark.parametrize("unit", UNITS)
def test_every_spelling_trains_and_scores_alike(tmp_path, unit):
    clean = corpus_in(tmp_path, f"{SENTENCES}{CLEAN}\n", unit=unit).vocabulary()
    units = clean.units(clean.split(CLEAN))
    assert [unit for unit in units if "<" in unit and unit != "<space>"] == ["<unk>", "</s>"]
    assert clean.decode(clean.encode(clean.split(CLEAN))) == CLEAN
    for line in SPELLED:
        assert (
            corpus_in(tmp_path, f"{SENTENCES}{line}\n", unit=unit).vocabulary().to_json() == clean.to_json()
        )
        assert clean.units(clean.split(line)) == units
        assert sum(clean.units_by_word(clean.split(line)), []) == units  # noqa: RUF017
        text = tokens_in(tmp_path, line, clean)
        assert (units_of(text, clean), text.oovs, text.words, text.characters) == ([*units, "</s>"], 0, 6, 25)


def test_output_can_echo_the_spelling(tmp_path):
    vocabulary = corpus_in(tmp_path, unit="char").vocabulary()
    assert vocabulary.units(["a", "<UNK>", "<eos>", "a"], echo=True) == [
        "a",
        "<space>",
        "<UNK>",
        "<eos>",
        "a",
    ]


def test_markers_in_vocabulary_and_class_files(tmp_path):
    data = {
        "vocab": "<UNK>\n!SENT_START\ncat\n<eos>\nthe\n<unk>\n",
        "class_file": "<UNK> 1\ncat 2\nthe 1\n</S> 2\n",
    }
    vocabulary = corpus_in(tmp_path, **data).vocabulary()
    assert vocabulary.words == ("<unk>", "cat", "</s>", "the")
    classed, order = with_classes(vocabulary, data_in(tmp_path, **data), 9)
    assert (classed.words, classed.class_starts.tolist()) == (("<unk>", "the", "cat", "</s>"), [0, 2, 4])
    assert order.tolist() == [0, 3, 1, 2]


def test_a_spelling_that_a_saved_model_holds_stays_a_word(tmp_path):
    saved = format_1(["a", "<UNK>", "<eos>", "</s>", "<unk>"])
    line = "<S> a <UNK> <Unk> <eos> <EOS>"
    for vocabulary in saved, Vocabulary.from_json(saved.replace().to_json()):
        assert vocabulary.encode(vocabulary.split(line)) == [0, 1, 4, 2]
        assert units_of(tokens_in(tmp_path, line, vocabulary), vocabulary) == [
            "a",
            "<UNK>",
            "<unk>",
            "<eos>",
            "</s>",
        ]
    assert saved.encode(saved.split("a <s> a")) == [0, 4, 0]


def test_a_saved_character_model_still_spells_what_it_learned_spelled():
    saved = format_1([*"<unk>", "<space>", "</s>", "<unk>"], "char")
    for vocabulary in saved, Vocabulary.from_json(saved.replace().to_json()):
        assert vocabulary.units(vocabulary.split("<s> <unk> </s>")) == [*"<unk>"]


def test_a_run_of_format_1_continues_on_the_tokens_it_began_with(tmp_path):
    saved, text = format_1(["a", "</s>", "<unk>"]).with_counts([2, 2, 4]), "u1 a <eos>\nu2 a <eos>\n"
    expected = ["<unk>", "a", "<unk>", "</s>"] * 2
    assert units_of(corpus_in(tmp_path, text).open(saved), saved) == expected
    assert units_of(open_held_out(data_in(tmp_path, valid=text), "valid", saved), saved) == expected


def test_a_literal_unk_is_one_known_piece(tmp_path):
    vocabulary = corpus_in(tmp_path, unit="sentencepiece", vocab=sentencepiece_model()).vocabulary()
    text = tokens_in(tmp_path, "<unk>", vocabulary)
    assert (text.tokens, text.oovs) == (2, 0)


@pytest.mark.parametrize("number", [-1, 3])
def test_an_id_out_of_range_is_no_word(number):
    with pytest.raises(InputError, match="from 0 to 2"):
        Vocabulary(["</s>", "<unk>", "a"]).decode([number])

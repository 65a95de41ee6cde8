"""A recogniser's table of tokens keeps its ids."""

import json

import pytest
import sentencepiece
from corpora import SENTENCES, corpus_in, data_in, sentencepiece_model

from rnnlm.corpus.training_text import with_classes
from rnnlm.corpus.vocab import OOV, Vocabulary
from rnnlm.corpus.vocab_files import read_table
from rnnlm.errors import InputError

ICEFALL = {"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, "bos_id": -1, "eos_id": -1}
TOKENS = ["<blk>", "<sos/eos>", "<unk>", "dog", "the", "zebra", "cat", "a"]
TABLE = "".join(f"{token} {number}\n" for number, token in enumerate(TOKENS))


@pytest.mark.parametrize(
    ("options", "eos", "reserved"), [({}, 2, [1]), ({"pad_id": 3}, 2, [1, 3]), (ICEFALL, 1, [0])]
)
def test_a_sentencepiece_model(tmp_path, options, eos, reserved):
    model = sentencepiece_model(**options)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    ours = Vocabulary.from_json(corpus_in(tmp_path, unit="sentencepiece", vocab=model).vocabulary().to_json())
    assert ours.words == tuple(map(theirs.id_to_piece, range(len(theirs))))
    assert (ours.eos, ours.unk, ours.reserved.tolist()) == (eos, theirs.unk_id(), reserved)
    for line in *SENTENCES.splitlines(), "the zebra":
        assert ours.encode(ours.split(line)) == theirs.encode(line)
    assert ours.text_counts[eos] == 3


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE + "#0 8\n#1 9\n",
        "".join(sorted(TABLE.splitlines(keepends=True))),
        "\n".join(TOKENS),
        "".join(f"{token}\t{min(0, 2 - number) / 2}\n" for number, token in enumerate(TOKENS)),
        json.dumps(dict(sorted(zip(TOKENS, range(8), strict=True))), indent=1),
    ],
    ids=["tokens.txt", "disambiguation", "unordered", "ESPnet", ".vocab", "JSON"],
)
def test_a_table_of_tokens(tmp_path, table):
    vocabulary = corpus_in(tmp_path, vocab=table, min_count=2).vocabulary()
    assert list(vocabulary.words) == TOKENS and vocabulary.reserved.tolist() == [0]
    assert vocabulary.text_counts.tolist() == [0, 3, 6, 2, 4, 0, 3, 2]
    assert vocabulary.encode(vocabulary.split("<sos/eos> the <blk> cat <sos/eos>")) == [4, 2, 6]
    assert vocabulary.decode([4, 0, 6]) == "the cat"


def test_wav2vec2s_bar_is_the_space(tmp_path):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"thecasonmdg"]
    table = json.dumps({token: number for number, token in enumerate(tokens)}).encode()
    vocabulary = Vocabulary.from_json(corpus_in(tmp_path, vocab=table, unit="char").vocabulary().to_json())
    assert list(vocabulary.words) == tokens and vocabulary.reserved.tolist() == [0, 1]
    assert vocabulary.encode(["a", "cat"]) == [9, 4, 8, 9, 5]
    assert vocabulary.decode([9, 4, 0, 8]) == "a c"
    assert read_table(tmp_path / "vocab").unit == "char"


def test_a_missing_marker_goes_after_the_last_id(tmp_path):
    (tmp_path / "json").write_text('{"a": 0, "|": 1, "[UNK]": 3, "[PAD]": 4}')
    vocabulary = read_table(tmp_path / "json")
    assert (vocabulary.unk, vocabulary.eos, vocabulary.appended, vocabulary.reserved.tolist()) == (
        3,
        5,
        1,
        [2, 4],
    )
    (tmp_path / "list").write_text("the\n<eos>\ncat\n")
    vocabulary = read_table(tmp_path / "list")
    assert vocabulary.names == ("the", "</s>", "cat", "<unk>")
    assert vocabulary.lookup(["</s>", "dog"]) == [1, OOV]


def test_classes_keep_the_ids_or_are_refused(tmp_path):
    vocabulary = corpus_in(tmp_path, vocab=TABLE).vocabulary()
    classed, order = with_classes(vocabulary, data_in(tmp_path, vocab=TABLE), 3)
    assert list(classed.words) == TOKENS and order.tolist() == [*range(8)] and len(classed.class_starts) == 4
    runs = data_in(tmp_path, vocab=TABLE, class_file="dog 7\nthe 7\nzebra 1\ncat 1\na 4\n")
    assert with_classes(vocabulary, runs, 9)[0].class_starts.tolist() == [0, 5, 7, 8]
    scattered = data_in(tmp_path, vocab=TABLE, class_file="dog 7\nthe 1\nzebra 7\ncat 1\na 4\n")
    with pytest.raises(InputError, match="consecutive ids"):
        with_classes(vocabulary, scattered, 9)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"vocab": b'{"a": 0, "b": 0}'}, "both have the id 0"),
        ({"vocab": b'{"eng": {"a": 0}}'}, "gives each token its id"),
        (
            {"vocab": b'{"<pad>": 0, "|": 1, "a": 2, "t": 3}', "train": "at\n"},
            'characters, which need "char"',
        ),
        ({"vocab": "<blk> 0\n\u2581the 1\n"}, 'pieces, which need "sentencepiece"'),
        ({"vocab": TABLE, "unit": "sentencepiece"}, "not a SentencePiece .model"),
        ({"vocab": "t\nh\ne\n", "unit": "char"}, "add <space>"),
    ],
)
def test_a_table_that_does_not_fit_is_explained(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        corpus_in(tmp_path, **keys).vocabulary()


def test_a_sentencepiece_model_needs_its_unit(tmp_path):
    with pytest.raises(InputError, match=r'is a SentencePiece model.*data.unit = "sentencepiece"'):
        corpus_in(tmp_path, vocab=sentencepiece_model()).vocabulary()

"""Each writer's lattices, damaged ones, and the files that `--out` makes."""

import gzip
import math
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import ARPA, run, save_tiny_model

import rnnlm

WORDS = "<eps> 0\nthe 1\n'em 2\ncafé 3\n!SIL 4\n#0 5\n"
# One lattice in every form: (source, target, word, graph, acoustic, transition ids), and final weights.
ARCS = [(0, 1, 1, 1.5, 20, [7, 7]), (0, 1, 2, 2, 10, [8]), (1, 2, 3, 0.5, 30, [9]), (1, 2, 0, 3, 25, [])]
FINAL = (2, 0.25, 4, [5])
PATHS = {"the café": (2.25, 54), "the": (4.75, 49), "'em café": (2.75, 44), "'em": (5.25, 39)}

COMPACT = "u1 \n0\t1\t1\t1.5,20,7_7\n0\t1\t2\t2,10,8\n1\t2\t3\t0.5,30,9\n1\t2\t0\t3,25,\n2\t0.25,4,5\n\n"
PLAIN = "u1\n3 4 0 0\n4 1 7 1 1.5,20\n4 1 8 2 2,1e1\n1 2 9 3 0.5,30\n1 2 6 0 3,25\n2 0.25,4\n"
HTK = r"""VERSION=1.1
UTTERANCE=u1
N=4 L=5
I=0 t=0.00
I=1 t=0.30
I=2 t=0.70
I=3 t=0.70
J=0 S=0 E=1 W=the v=2 a=-20 l=-1.5
J=1 S=0 E=1 W=\'em a=-10 l=-2
J=2 S=1 E=2 W=caf\303\251 a=-30 l=-0.5 p=0.9
J=3 S=1 E=2 W=!NULL a=-25 l=-3  # silence
J=4 S=2 E=3 W=!EXIT a=-4 l=-0.25
"""
POCKETSPHINX = """# A comment
start=6
end=0
N=7\tL=8
I=0\tW=!SENT_END\nI=1\tW=café\nI=2\tW=!SENT_START\nI=3\tW=the\nI=4\tW='em\nI=5\tW=the\nI=6\tW=!SENT_START
J=0\tS=6\tE=3\ta=-20 l=-1.5\nJ=1\tS=6\tE=4\ta=-10 l=-2
J=2\tS=3\tE=1\ta=-30 l=-0.5\nJ=3\tS=4\tE=1\ta=-30 l=-0.5\nJ=4\tS=3\tE=2\ta=-25 l=-3\nJ=5\tS=4\tE=2\ta=-25 l=-3
J=6\tS=1\tE=0\ta=-4 l=-0.25\nJ=7\tS=2\tE=0\ta=-4 l=-0.25
"""


def slf(score, header):
    """Long names, quoted words, nodes out of order, and a dead end that only the times give away."""
    links = [*(arc[:5] for arc in ARCS), (2, 3, 0, *FINAL[1:3]), (0, 4, 1, 0, 0)]
    lines = [
        header,
        'UTTERANCE="u1"',
        "NODES=5 LINKS=6",
        "I=4 time=1",
        *(f"I={n} time={n}" for n in (3, 1, 0, 2)),
    ]
    for number, (source, target, word, graph, acoustic) in enumerate(links):
        spelled = WORDS.split()[2 * word] if word else "</s>"
        scores = f"acoustic={score(acoustic):.12E} language={score(graph):.12E}"
        lines.append(f'J={number} START={source} END={target} WORD="{spelled}" {scores}')
    return "\n".join(lines)


def binary(compact=True):
    def weight(graph, acoustic, ids):
        return struct.pack("<ff", graph, acoustic) + struct.pack(f"<i{len(ids)}i", len(ids), *ids) * compact

    kind = b"compactlattice44" if compact else b"lattice4"
    content = b"u1 " + struct.pack(f"<ii6si{len(kind)}s", 2125659606, 6, b"vector", len(kind), kind)
    content += struct.pack("<iiQqqq", 2, 0, 3, 0, 3, 0)
    for state in range(3):
        arcs = [arc for arc in ARCS if arc[0] == state]
        content += weight(*FINAL[1:]) if state == FINAL[0] else weight(math.inf, math.inf, [])
        content += struct.pack("<q", len(arcs))
        for _, target, word, *rest in arcs:
            labels = struct.pack("<ii", word if compact else len(rest[2]), word)
            content += labels + weight(*rest) + struct.pack("<i", target)
    return content


FORMS = {
    "compact": COMPACT,
    "plain": PLAIN,
    "binary": binary(),
    "plain binary": binary(compact=False),
    "compressed": gzip.compress(binary()),
    "windows": "\ufeff" + COMPACT.replace("\n", "\r\n"),
    "htk": HTK,
    "pocketsphinx": POCKETSPHINX,
    "rasr": slf(lambda cost: -cost, "VERSION=1.0"),
    "srilm": slf(lambda cost: -cost / math.log(10), "base=10"),
    "sphinx4": slf(lambda cost: -cost / math.log(1.0001), "base=1.0001"),
    "probabilities": slf(lambda cost: math.exp(-cost), "base=0"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("words.txt").write_text(WORDS, encoding="utf-8")
    save_tiny_model(tmp_path)


def saved(content, name="u1.lat"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def lattice(*arguments, stdin=None):
    return run("lattice", "--model", ".", "--words", "words.txt", *arguments, stdin=stdin)


def best(path, **weights):
    search = rnnlm.Search(**weights)
    (result,) = rnnlm.load(".", device="cpu").rescore_lattices(rnnlm.read_lattices(path, "words.txt"), search)
    return result


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_read_and_written_back(form):
    logprobs = rnnlm.load(".", device="cpu").score([*PATHS])
    totals = {
        words: 0.1 * acoustic + 0.5 * graph - 0.5 * logprob
        for (words, (graph, acoustic)), logprob in zip(PATHS.items(), logprobs, strict=True)
    }
    winner = min(totals, key=totals.get)
    assert (
        lattice("--out", "out.gz", "-" if form == "binary" else saved(FORMS[form]), stdin=binary()).stdout
        == f"u1 {winner}\n"
    )
    for result in best(saved(FORMS[form])), best("out.gz", lm_weight=0):
        assert (result.utterance, result.words) == ("u1", winner.split())
        assert result.cost == pytest.approx(totals[winner], abs=1e-4)
    assert result.lattice.format == best("u1.lat").lattice.format


@pytest.mark.parametrize("content", [COMPACT.encode(), binary(), binary(compact=False)], ids=len)
def test_kaldis_bytes_pass_through_unchanged(content):
    assert best(saved(content), lm_weight=0, order=1).encode() == content


def test_an_slf_keeps_its_times_and_other_fields():
    written = best(saved(HTK), lm_weight=0, order=1, word_penalty=2).encode().decode()
    assert "lmscale=10\nwdpenalty=-20\n" in written
    assert "I=1 t=0.3\n" in written
    assert "S=0 E=1 W=the a=-20 l=-1.5 v=2\n" in written
    assert "p=" not in written


@pytest.mark.parametrize(
    ("content", "weights"),
    [
        (COMPACT, (0.1, 0.5, 0)),
        ("lmscale=8 wdpenalty=-4\n" + HTK, (0.125, 0.5, 0.5)),
        ("lmscale=8 wdpenalty=-4 base=10\n" + HTK, (0.125, 0.5, 0.5 * math.log(10))),
        (POCKETSPHINX.replace("l=", "x="), (0.1, 1, 0)),
    ],
)
def test_default_weights(content, weights):
    chosen = best(saved(content)).weights
    assert (chosen.acoustic_scale, chosen.lm_weight, chosen.word_penalty) == pytest.approx(weights)


def test_an_slf_without_a_name_takes_its_files():
    assert (
        best(saved(gzip.compress(POCKETSPHINX.encode()), "sw1_0.98-1.5.slf.gz")).utterance == "sw1_0.98-1.5"
    )


def test_ignored_labels_are_not_words():
    with_silence = saved("u1\n0 1 4\n1 2 1\n2 3 5\n3\n")
    assert lattice(with_silence).stdout == "u1 !SIL the\n"
    assert lattice("--ignore", "!SIL", with_silence).stdout == "u1 the\n"


@pytest.mark.parametrize(
    "content",
    ["u1\n\n", "u1\n0 1 1\n\n", "UTTERANCE=u1\nN=0 L=0\n", binary()[:53] + struct.pack("<qqq", -1, 0, 0)],
)
def test_a_lattice_without_a_path_gives_an_empty_line(content):
    assert lattice("--out", "out", saved(content)).stdout == lattice("out").stdout == "u1\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COMPACT.replace("1\t2\t0", "1\t0\t0"), "cycle"),
        (HTK.replace("S=1 E=2 W=!NULL", "S=2 E=1 W=!NULL"), "cycle"),
        (COMPACT.replace("\t3\t", "\t33\t"), "word id 33"),
        (COMPACT.replace("1.5", "nan"), "not a number"),
        (COMPACT[:-12], "cut short"),
        (COMPACT[:-16], "cut short"),
        (HTK.rpartition("J=4")[0], "cut short"),
        (HTK[:-26], "cut short"),
        (HTK.replace("E=3", "E=9"), "no node 9"),
        (HTK.replace("a=-20", "a=-20,5"), "line 8"),
        *((binary()[:size], "cut short") for size in (9, 40, 90, 130, -1)),
    ],
)
def test_faults_name_the_file_and_the_utterance(content, message):
    with pytest.raises(rnnlm.InputError, match=rf"u1\.lat, utterance u1.*{message}"):
        lattice("--out", "out", saved(content))
    assert not [*Path().glob("*out*")]


def test_other_faults():
    with pytest.raises(rnnlm.InputError, match="--words"):
        run("lattice", "--model", ".", saved(COMPACT))
    with pytest.raises(rnnlm.InputError, match='neither "\'em" nor <unk>'):
        lattice("--old-lm", saved(ARPA.replace("<unk>", "yak"), "old.arpa"), saved(COMPACT))
    with pytest.raises(rnnlm.InputError, match="is empty"):
        lattice(saved(""))
    with pytest.raises(rnnlm.InputError, match="overwrite the input"):
        lattice("--out", ".", saved(COMPACT))
    with pytest.raises(rnnlm.InputError, match="one file cannot hold"):
        lattice("--out", "out", saved(COMPACT), saved(binary(), "other"))


def test_several_files_go_to_one_archive_or_to_a_directory():
    archives = saved(binary() * 2, "a"), saved(binary(), "b")
    printed = lattice("--out", "all", *archives).stdout
    assert lattice("--lm-weight", 0, "all").stdout == printed
    lattice("--out", "each/", *archives)
    assert Path("each/a").read_bytes() + Path("each/b").read_bytes() == Path("all").read_bytes()
    assert lattice("--out", "slf", saved(HTK * 2, "c"), saved(HTK, "d")).stdout == printed
    assert lattice("--lm-weight", 0, "slf/c", "slf/d").stdout == printed


@pytest.mark.skipif(not shutil.which("lattice-best-path"), reason="needs Kaldi")
@pytest.mark.parametrize("form", ["compact", "plain", "binary", "plain binary"])
def test_kaldi_finds_the_same_best_path(form):
    words = lattice(
        "--out", "out", saved(FORMS[form] + "\n" if form == "plain" else FORMS[form])
    ).stdout.split()
    command = ["lattice-best-path", "--acoustic-scale=0.1", "ark:out", "ark,t:-"]
    _, *ids = subprocess.run(command, capture_output=True, check=True).stdout.split()
    assert [WORDS.split()[2 * int(number)] for number in ids] == words[1:]


def test_the_example_rescores_a_decode_directory():
    Path("decode $1").mkdir()
    for job in "12":
        saved(gzip.compress(binary().replace(b"u1", b"u" + job.encode())), f"decode $1/lat.{job}.gz")
    saved(ARPA, "old.arpa")
    saved("u1 the\nu2 the\n", "text")
    Path(saved(f'#!/bin/sh\nexec "{sys.executable}" -m rnnlm "$@"\n', "rnnlm")).chmod(0o755)
    script = Path(__file__).parents[1] / "examples/kaldi.sh"
    result = subprocess.run(
        [script, ".", "words.txt", "old.arpa", "decode $1", "rescored", "--device=cpu", "--ref=text"],
        env=os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert "oracle     WER 0.00%" in result.stderr, result.stderr
    again = lattice("--lm-weight", 0, "rescored/lat.1.gz", "rescored/lat.2.gz").stdout
    assert Path("rescored/best.txt").read_text(encoding="utf-8") == again
    assert Path("rescored/num_jobs").read_text() == "2\n"

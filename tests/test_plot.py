import json

import pytest
from tiny_models import run

import rnnlm

matplotlib = pytest.importorskip("matplotlib")


def make_run(directory, perplexities):
    directory.mkdir(parents=True)
    epochs = [
        {"epoch": epoch, "lrate": 20 / 2**epoch, "train_ppl": 0.9 * value, "val_ppl": value, "seconds": 1}
        for epoch, value in enumerate(perplexities, 1)
    ]
    (directory / "metrics.jsonl").write_text("".join(f"{json.dumps(epoch)}\n" for epoch in epochs))
    return directory


def test_names_stay_text_and_tell_runs_apart(tmp_path):
    runs = [
        make_run(tmp_path / "_a/$\\x$", [200, 150.5]),
        make_run(tmp_path / "b/$\\x$", [300, 1e304]),
    ]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run("plot", *runs, "--out", tmp_path / "curves.svg", "--title", "$1 < $2")
    picture = (tmp_path / "curves.svg").read_text()
    for text in ("_a/$\\x$: best 150.5", "b/$\\x$: best 300", "$1 &lt; $2", "learning rate"):
        assert f">{text}<" in picture


def test_a_run_without_an_epoch_is_left_out_and_characters_get_their_bits(tmp_path, caplog):
    characters, waiting, begun = make_run(tmp_path / "a", [5]), make_run(tmp_path / "b", []), tmp_path / "c"
    begun.mkdir()
    (begun / "config.toml").touch()
    metrics = characters / "metrics.jsonl"
    metrics.write_text(
        metrics.read_text().replace("}", ', "val_ppl_word": 800, "val_bits_per_character": 2.25}')
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run("plot", waiting, characters, begun, "--out", tmp_path / "curves.svg")
    assert ">a: best 5; 2.250 bits, 800 per word<" in (tmp_path / "curves.svg").read_text()
    assert caplog.text.count("no finished epoch") == 2


def test_one_epoch_makes_a_png(tmp_path):
    run("plot", make_run(tmp_path / "run", [120]), "--out", tmp_path / "new/curves.png")
    assert (tmp_path / "new/curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("metrics", "out", "message"),
    [("", "a.png", "no finished epoch"), ('\n{"epoch": 1}', "a.png", "line 2"), ("", "a.txt", "must end in")],
)
def test_faults_are_named(tmp_path, metrics, out, message):
    (tmp_path / "metrics.jsonl").write_text(metrics)
    with pytest.raises(rnnlm.InputError, match=message):
        run("plot", tmp_path, "--out", tmp_path / out)

"""Training speed of two one-thread MPI ranks against one, on the CPU. Needs two idle cores."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click
from shapes import CASES, CLIP, LRATES, Case

from rnnlm.corpus.text import read_sentence_groups

EPOCHS = 4


def words_per_second(case: Case, batch_size: int, ranks: int, text: Path, steps: int) -> float:
    """The best of several short epochs, through the command line. The first may compile kernels."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "empty.toml").touch()
        (directory / "valid.txt").write_text(
            " ".join(next(filter(None, read_sentence_groups(text, "skip")))[0])
        )
        settings = {
            "device": "cpu",
            "threads": 1,
            "data.train": str(text.resolve()),
            "data.valid": "valid.txt",
            "data.mode": "stream",
            "model.embedding": case.embedding,
            "model.hidden": case.hidden,
            "model.dropout": case.dropout,
            "model.tied": False,
            "train.optimizer": case.optimizer,
            "train.lrate": LRATES[case.optimizer],
            "train.clip": CLIP,
            "train.batch_size": batch_size,
            "train.bptt": case.bptt,
            "train.epochs": EPOCHS,
            "train.epoch_words": steps * batch_size * case.bptt,
            "train.workers": ranks,
        }
        launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)] if ranks > 1 else []
        options = [f"--set={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
        command = [*launcher, sys.executable, "-m", "rnnlm", "train", "--config", directory / "empty.toml"]
        done = subprocess.run([*command, *options], capture_output=True, text=True)
        if done.returncode:
            raise click.ClickException(done.stderr)
        epochs = map(json.loads, (directory / "runs/empty/metrics.jsonl").read_text().splitlines())
        return max(epoch["train_tokens"] / epoch["train_seconds"] for epoch in epochs)


@click.command(help=__doc__)
@click.option("--text", type=click.Path(exists=True, path_type=Path), default="data/ptb/ptb.train.txt")
@click.option("--shape", "shapes", type=click.Choice(["small", "medium", "large"]), multiple=True)
@click.option("--batch-size", "batch_sizes", type=int, multiple=True, default=[20, 128], show_default=True)
@click.option("--steps", default=20, show_default=True, help="Steps in each timed epoch.")
def main(text: Path, shapes: tuple[str, ...], batch_sizes: tuple[int, ...], steps: int) -> None:
    click.echo("| shape | batch | one rank, words/s | two ranks, words/s | ratio |\n|---|---|---|---|---|")
    for shape in shapes or ["small"]:
        for batch_size in batch_sizes:
            one, two = (words_per_second(CASES[shape], batch_size, ranks, text, steps) for ranks in (1, 2))
            click.echo(f"| {shape} | {batch_size} | {one:,.0f} | {two:,.0f} | {two / one:.2f} |")


if __name__ == "__main__":
    main()

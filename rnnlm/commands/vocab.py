"""rnnlm vocab"""

from pathlib import Path
from typing import Any

import click

from rnnlm.files import write_outputs


@click.command("vocab")
@click.argument("texts", metavar="TEXT...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--size",
    "--vocab-size",
    "vocab_size",
    type=click.IntRange(min=2),
    help="Keep at most this many entries, </s> and <unk> included.  [default: all; 8000 pieces]",
)
@click.option("--min-count", type=click.IntRange(min=1), default=1, help="Leave out words rarer than this.")
@click.option("--classes", type=click.IntRange(min=1), help="Make this many classes, in CNTK's format.")
@click.option(
    "--unit", type=click.Choice(["word", "char", "sentencepiece"]), default="word", show_default=True
)
@click.option("--blank-lines", type=click.Choice(["skip", "keep"]), default="skip", show_default=True)
@click.option(
    "--ids/--no-ids", default=None, help="Each line starts with an utterance id, as in Kaldi's text."
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="The file to write. With --classes, the directory for vocab.txt, word2cls.txt and cls2idx.txt.",
)
def command(texts: tuple[Path, ...], classes: int | None, out: Path | None, **settings: Any) -> None:
    """Build a vocabulary, and word classes.

    Prints `word count` lines, commonest first. With --unit sentencepiece it trains a SentencePiece
    model and writes it to --out. A TEXT of - is standard input.
    """
    from rnnlm.config.schema import DataConfig
    from rnnlm.corpus.training_text import TrainingCorpus, with_classes
    from rnnlm.corpus.units import train_sentencepiece
    from rnnlm.corpus.vocab_files import format_cntk, format_counts

    if settings["unit"] == "sentencepiece":
        if out is None or classes or settings["min_count"] > 1:
            raise click.UsageError("--unit sentencepiece needs --out, and takes no --classes or --min-count")
        write_outputs({out: train_sentencepiece(texts, settings["vocab_size"], settings["ids"])}, texts)
        return

    data = DataConfig(train="", valid="", **settings)
    vocabulary = TrainingCorpus(data, [texts]).vocabulary()
    if classes:
        vocabulary, _ = with_classes(vocabulary, data, classes)
    words, counts = vocabulary.words, vocabulary.text_counts.tolist()
    if vocabulary.class_starts is None:
        listing = format_counts(words, counts)
        files = {"": listing}
    else:
        files = format_cntk(words, counts, vocabulary.class_starts.tolist())
        listing = files["vocab.txt"]
    if out is None:
        click.echo(listing.encode(), nl=False)
    else:
        write_outputs({out / name: content.encode() for name, content in files.items()}, texts)
    click.echo(
        f"{len(words):,} entries; <unk> is {counts[vocabulary.unk] / sum(counts):.2%} of the tokens", err=True
    )

"""rnnlm import"""

from pathlib import Path
from typing import Any

import click

from rnnlm.commands.options import PATH


@click.command("import")
@click.argument("checkpoint", type=PATH)
@click.option(
    "--vocab",
    type=PATH,
    required=True,
    help="The model's own ids: a token a line, tokens.txt, vocab.json or a SentencePiece model.",
)
@click.option("--sentencepiece", type=PATH, help="The SentencePiece model, if --vocab only lists its pieces.")
@click.option("--unit", type=click.Choice(["word", "char"]), help="[default: as --vocab suggests]")
@click.option("--nonlinearity", type=click.Choice(["tanh", "relu"]), help="That of a torch.nn.RNN.")
@click.option("--out", type=PATH, required=True, help="The model file to write.")
def command(
    checkpoint: Path, vocab: Path, sentencepiece: Path | None, unit: Any, nonlinearity: str | None, out: Path
) -> None:
    """Convert a PyTorch model.

    CHECKPOINT is a .pt or .safetensors file from PyTorch's word_language_model example, icefall or ESPnet.
    """
    from rnnlm.corpus.vocab_files import read_table
    from rnnlm.files import require_replaceable
    from rnnlm.formats.torch_models import import_model

    if unit and sentencepiece:
        raise click.UsageError("give --unit or --sentencepiece, not both")
    require_replaceable(out, [checkpoint, vocab, sentencepiece or vocab])
    saved = import_model(checkpoint, read_table(vocab, unit, sentencepiece), nonlinearity)
    out.parent.mkdir(parents=True, exist_ok=True)
    saved.save(out.resolve())
    click.echo(f"{out}: {saved.graph.parameter_count:,} parameters, unit {saved.vocabulary.unit}", err=True)

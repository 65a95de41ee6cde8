"""Several texts, each read as many times a pass as its weight says."""

from collections.abc import Sequence

import numpy as np

from rnnlm.corpus.tokens import Block, TokenFile


class Mixture:
    """Has the figures of a TokenFile, for one pass. `tokens` is exact, and the others are averages."""

    def __init__(self, texts: Sequence[TokenFile], weights: Sequence[float]) -> None:
        self._texts = texts
        self._shares = [
            max(1, round(weight * text.tokens)) for text, weight in zip(texts, weights, strict=True)
        ]

        def weighted(figure: str) -> np.ndarray:
            parts = zip(texts, weights, strict=True)
            return np.rint(sum(weight * getattr(text, figure) for text, weight in parts)).astype(np.int64)

        self.tokens = sum(self._shares)
        self.sentences, self.words = int(weighted("sentences")), int(weighted("words"))
        self.oovs, self.characters = int(weighted("oovs")), int(weighted("characters"))
        self.counts = weighted("counts")
        self.unweighted_counts = np.sum([text.counts for text in texts], axis=0)
        self.digests = {file: digest for text in texts for file, digest in text.digests.items()}

    def blocks(self, pass_seed: tuple[int, int] | None = None) -> list[Block]:
        """What the pass reads. `pass_seed` is the run's seed and the pass's number."""
        seed, pass_number = pass_seed or (0, 0)
        blocks: list[Block] = []
        for number, (text, share) in enumerate(zip(self._texts, self._shares, strict=True)):
            repeats, extra = divmod(share, text.tokens)
            blocks += text.blocks() * repeats
            blocks += _part(
                text, pass_number * extra % text.tokens, extra, np.random.default_rng([seed, number])
            )
        return blocks


def _part(text: TokenFile, first: int, size: int, random: np.random.Generator) -> list[Block]:
    """`size` tokens from place `first` of a circle of the text's blocks, whose order is random but fixed.

    So each pass samples the whole text, and goes on where the last one stopped.
    """
    blocks = text.blocks()
    chosen, place = [], 0
    for number in random.permutation(len(blocks)).tolist() * 2:
        _, start, stop = blocks[number]
        offset = start - place
        place += stop - start
        start, stop = max(start, first + offset), min(stop, first + size + offset)
        if start < stop:
            chosen.append(Block(text, start, stop))
    return sorted(chosen, key=lambda block: block.start)

"""How many words a hypothesis has wrong."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein


def edit_distance(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Substitutions, insertions and deletions."""
    # As numbers, since rapidfuzz would compare the words' hashes.
    numbers = {word: number for number, word in enumerate(reference)}
    return Levenshtein.distance(
        [numbers[word] for word in reference], [numbers.get(w, -1) for w in hypothesis]
    )


def error_rate(name: str, errors: int, words: int) -> str:
    return f"{name:<10} WER {errors / words:.2%} ({errors:,} errors in {words:,} words)"

"""The table that every benchmark of speed prints, so that their rows can be put together."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

COLUMNS = "feature, precision, Python, command, peer's best, its way, ratio, share of the peak, notes"
HEADER = f"| {COLUMNS.replace(', ', ' | ')} |\n" + "|---" * len(COLUMNS.split(", ")) + "|"


class Row(NamedTuple):
    """Speeds are in tokens a second, and 0 where there is none. The ratio is Python's to the peer's."""

    feature: str
    precision: str
    python: float
    command: float = 0.0
    peer: float = 0.0
    way: str = ""
    share: float = 0.0
    notes: str = ""

    def __str__(self) -> str:
        speeds = [f"{speed:,.0f}" if speed else "" for speed in (self.python, self.command, self.peer)]
        ratio = f"{self.python / self.peer:.2f}" if self.peer else ""
        share = f"{self.share:.0%}" if self.share else ""
        return (
            f"| {' | '.join([self.feature, self.precision, *speeds, self.way, ratio, share, self.notes])} |"
        )


def count_tokens(lines: list[str]) -> int:
    return sum(len(line.split()) + 1 for line in lines)


def run_command(*words: object, **environment: str) -> tuple[float, str]:
    """The seconds that rnnlm takes with these arguments, Python's start included, and its output."""
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    command, started = [sys.executable, "-m", "rnnlm", *map(str, words)], time.perf_counter()
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - started, result.stdout

"""The shipped recipes, and the rules about who imports what."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rnnlm
from rnnlm.config.defaults import TextSize
from rnnlm.config.parse import load_config, recipe_names
from rnnlm.config.resolve import resolve_new_run
from rnnlm.model.graph import Graph, layer_configs
from rnnlm.model.layer import Lexicon

PACKAGE = Path(rnnlm.__file__).parent
# The first column of the table of modules.
LAYOUT = (
    (PACKAGE.parent / "docs/internals.md")
    .read_text(encoding="utf-8")
    .partition("## Layout")[2]
    .partition("\n## ")[0]
)
ROWS = [re.findall(r"`(\w+)", line.split("|")[1]) for line in LAYOUT.splitlines() if line.startswith("| `")]
RANKS = {name: rank for rank, names in enumerate(ROWS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names
            )


def test_imports_run_down_the_documented_table_and_only_the_back_end_names_a_device():
    assert RANKS.keys() == {path.stem for path in PACKAGE.glob("[a-z]*") if path.name != "py.typed"}
    for file in (*PACKAGE.glob("[a-z]*/**/*.py"), *PACKAGE.glob("[a-z]*.py")):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(file):
            assert name[0] != "torch", file
            if name[0] in ("numba", "cupy", "llvmlite") or name[1:3] in (
                ["backend", "cpu"],
                ["backend", "cuda"],
            ):
                assert part == "backend", (file, name)
            if name[0] == "rnnlm" and name[1:2] and name[1] in RANKS:
                assert RANKS[name[1]] >= RANKS[part], (file, name)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rnnlm", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "rescore" in result.stdout
    assert "numpy" not in result.stderr


# The published counts, in millions.
PARAMETERS = {
    "ptb-small": 4.7,
    "ptb-medium": 19.8,
    "ptb-large": 66.0,
    "ptb-awd": 24.2,
    "ptb-mogrifier": 24.0,
    "ptb-mos": 21.5,
}


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_builds(name):
    config = resolve_new_run(load_config(name), TextSize(929_589, 73_760, 10_000, "word"), {}, {}).config()
    assert config == resolve_new_run(load_config(name), TextSize(10**7, 9, 10_000, "word"), {}, {}).config()
    graph = Graph(layer_configs(config.model), Lexicon(np.ones(10_000), np.arange(0, 10_001, 200)))
    assert config.data.train == "ptb.train.txt"
    if name in PARAMETERS:
        assert round(graph.parameter_count / 1e6, 1) == PARAMETERS[name]

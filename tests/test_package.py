"""The shipped recipes, and the rules about who imports what."""

import ast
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
ORDER = [
    "cli",
    "commands",
    "api",
    "plot",
    "trainer",
    "decoding",
    "training",
    "evaluation",
    "formats",
    "model",
    "reader",
    "corpus",
    "backend",
    "config",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names
            )


def test_imports_run_one_way_and_only_the_back_end_knows_the_device():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            assert name[0] != "torch", path
            assert name[0] not in ("numba", "cupy", "llvmlite") or part == "backend", path
            if name[0] == "rnnlm" and part in ORDER and name[1:2] and name[1] in ORDER:
                assert ORDER.index(name[1]) >= ORDER.index(part), (path, name)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rnnlm", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "rescore" in result.stdout
    assert "numpy" not in result.stderr


# The published counts, in millions.
PARAMETERS = {"ptb-small": 4.7, "ptb-medium": 19.8, "ptb-large": 66.0, "ptb-awd": 24.2}


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_builds(name):
    config = resolve_new_run(load_config(name), TextSize(929_589, 73_760, 10_000, "word"), {}, {}).config()
    assert config == resolve_new_run(load_config(name), TextSize(10**7, 9, 10_000, "word"), {}, {}).config()
    graph = Graph(layer_configs(config.model), Lexicon(np.ones(10_000), np.arange(0, 10_001, 200)))
    assert config.data.train == "ptb.train.txt"
    if name in PARAMETERS:
        assert round(graph.parameter_count / 1e6, 1) == PARAMETERS[name]

"""The search, against scoring every path."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import MODELS
from tiny_models import ARPA, on_cpu, run, save_tiny_model, slots_in_use, tiny_model, tiny_speller

import rnnlm
from rnnlm.decoding.lattices import rescoring, search
from rnnlm.decoding.word_errors import edit_distance
from rnnlm.formats.lattices.lattice import END

WORDS = ["<eps>", "the", "market", "fell", "zebra", "a", "<UNK>", "<s>"]
WEIGHTS = {"acoustic_scale": 0.3, "lm_weight": 0.7, "word_penalty": -0.4}


@pytest.fixture(scope="module")
def model():
    return on_cpu(tiny_model())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lattices")
    (folder / "words.txt").write_text("".join(f"{word} {number}\n" for number, word in enumerate(WORDS)))
    (folder / "lm.arpa").write_text(ARPA)
    save_tiny_model(folder)
    return folder


def random_entry(name, seed, states=6, arcs=12):
    """With epsilons, repeated words, dead ends, several final states, and states in any order."""
    draw = random.Random(seed)
    names = draw.sample(range(3 * states), states)
    pairs = [(0, 1), *(sorted(draw.sample(range(states), 2)) for _ in range(draw.randint(1, arcs)))]

    def weight():
        return f"{draw.uniform(0, 4):.3f},{draw.uniform(-2, 9):.3f},{draw.randint(1, 99)}"

    lines = [f"{names[a]} {names[b]} {draw.choice([0, *range(len(WORDS))])} {weight()}" for a, b in pairs]
    lines += [f"{names[state]} {weight()}" for state in draw.sample(range(states), draw.randint(1, 3))]
    return "\n".join([name, *lines, "", ""])


def sausage(name, length, seed=0, width=4):
    draw = random.Random(seed)
    arcs = [
        f"{state} {state + 1} {word} {draw.random():.3f},{draw.uniform(0, 9):.3f},"
        for state in range(length)
        for word in range(1, width + 1)
    ]
    return "\n".join([name, *arcs, f"{length}", "", ""])


def read(folder, *entries):
    (folder / "lat").write_bytes(b"".join(x if isinstance(x, bytes) else x.encode() for x in entries))
    return [*rnnlm.read_lattices(folder / "lat", folder / "words.txt")]


def every_path(lattice, state=None):
    """Each path's words, graph cost, acoustic cost and transition ids."""
    state = lattice.start if state is None else state
    for (source, target, word, graph, acoustic), ids in zip(
        lattice.arcs.tolist(), lattice.transitions, strict=True
    ):
        if source == state:
            own = [WORDS[word]] if WORDS[word] not in ("<eps>", "<s>") else []
            for rest in [([], 0, 0, [])] if target == END else every_path(lattice, target):
                yield own + rest[0], graph + rest[1], acoustic + rest[2], [ids, *rest[3]]


def rescored_paths(model, lattice, old_lm=None, **options):
    """The paths, with their new graph costs."""
    paths = [*every_path(lattice)]
    logprobs = model.score([" ".join(words) for words, *_ in paths], **options)
    for (words, graph, *rest), logprob in zip(paths, logprobs, strict=True):
        old = graph if old_lm is None else -old_lm.score([words]).logprobs.sum()
        yield words, graph + WEIGHTS["lm_weight"] * (-logprob - old), *rest


def total(path):
    words, graph, acoustic, _ = path
    return WEIGHTS["acoustic_scale"] * acoustic + graph + WEIGHTS["word_penalty"] * len(words)


def assert_exact(model, folder, seeds, old_lm=None, **options):
    lattices = read(folder, *(random_entry(f"u{number}", seed) for number, seed in enumerate(seeds)))
    results = [
        *model.rescore_lattices(lattices, rnnlm.Search(exact=True, old_lm=old_lm, **WEIGHTS), **options)
    ]
    wide = rnnlm.Search(beam=1e9, max_states=999, order=9, old_lm=old_lm, **WEIGHTS)
    together = model.rescore_lattices(lattices, wide, **options)
    written = read(folder, *(result.encode() for result in results))
    for lattice, result, in_batch, after in zip(lattices, results, together, written, strict=True):
        paths = [*rescored_paths(model, lattice, old_lm, **options)]
        lowest = min(map(total, paths), default=math.inf)
        assert [result.cost, in_batch.cost] == pytest.approx([lowest] * 2, abs=2e-4)
        assert result.words in ([path[0] for path in paths if total(path) < lowest + 2e-4] or [[]])
        wanted, found = (
            sorted(x, key=lambda path: (path[3], path[0], path[2])) for x in (paths, every_path(after))
        )
        assert [(path[0], path[3]) for path in found] == [(path[0], path[3]) for path in wanted]
        assert [*map(total, found)] == pytest.approx([*map(total, wanted)], abs=2e-4)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=3), st.booleans())
def test_an_exact_search_equals_scoring_every_path(model, folder, seeds, has_old_lm):
    assert_exact(model, folder, seeds, rnnlm.ArpaModel(folder / "lm.arpa") if has_old_lm else None)
    assert slots_in_use(model) == 0


@pytest.mark.parametrize("kind", [*MODELS, "char", "sentencepiece", "byte"])
def test_every_cell_output_and_unit(folder, kind):
    assert_exact(on_cpu(tiny_model(kind) if kind in MODELS else tiny_speller(kind)), folder, range(4))


def test_mixtures(folder):
    options = {"arpa": rnnlm.ArpaModel(folder / "lm.arpa"), "arpa_weight": 0.3, "unk_penalty": 2}
    assert_exact(on_cpu(tiny_model(), tiny_model("tanh"), weights=[1, 3]), folder, range(4), **options)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([0, 1, 6]), st.integers(1, 3), st.integers(1, 3))
def test_however_it_prunes_the_winner_has_its_true_cost(model, folder, seed, beam, max_states, order):
    old_lm = rnnlm.ArpaModel(folder / "lm.arpa")
    (lattice,) = read(folder, random_entry("u", seed, states=7, arcs=20))
    narrow = rnnlm.Search(beam=beam, max_states=max_states, order=order, old_lm=old_lm, **WEIGHTS)
    (result,) = model.rescore_lattices([lattice], narrow)
    costs = [total(path) for path in rescored_paths(model, lattice, old_lm) if path[0] == result.words]
    assert any(result.cost == pytest.approx(cost, abs=2e-4) for cost in costs or [math.inf])
    assert bool(costs) == any(every_path(lattice))
    (written,) = read(folder, result.encode())
    assert min(map(total, every_path(written)), default=math.inf) == pytest.approx(result.cost, abs=2e-4)


def test_a_stream_carries_each_best_path(model, folder):
    lattices = read(folder, sausage("u", 2), "empty\n\n", sausage("v", 3, seed=1))
    first, _, second = model.rescore_lattices(lattices, rnnlm.Search(exact=True, **WEIGHTS), mode="stream")

    def cost(path):
        logprob = model.score([" ".join(first.words), " ".join(path[0])], mode="stream")[1]
        return total(path) + WEIGHTS["lm_weight"] * (-logprob - path[1])

    assert second.cost == pytest.approx(min(map(cost, every_path(lattices[2]))), abs=2e-4)


def test_a_huge_lattice_is_pruned_harder_and_refused_an_exact_search(model, folder, monkeypatch):
    lattices = read(folder, sausage("huge", 60))
    (result,) = model.rescore_lattices(lattices, rnnlm.Search(beam=math.inf, order=99))
    assert len(result.words) == 60
    assert len(set(result.expansion.sources)) <= 1 + 60 * 16
    monkeypatch.setattr(search, "MOST_EXACT_TOKENS", 1000)
    with pytest.raises(rnnlm.InputError, match="utterance huge: it has too many paths"):
        next(model.rescore_lattices(lattices, rnnlm.Search(exact=True)))


def test_lattices_are_read_only_a_batch_ahead(model, folder, monkeypatch):
    monkeypatch.setattr(rescoring, "LATTICES_A_BATCH", 2)
    lattices = iter(read(folder, *(sausage(name, 2) for name in "abcde")))
    assert next(model.rescore_lattices(lattices)).utterance == "a"
    assert next(lattices).utterance == "c"


def lattice_command(folder, *options):
    return run("lattice", "--model", folder, "--words", folder / "words.txt", *options, folder / "lat")


def test_error_rates(model, folder):
    lattices = read(folder, *(random_entry(f"u{seed}", seed) for seed in range(30)))
    draw = random.Random(0)
    references = [draw.choices(WORDS[1:6], k=draw.randrange(5)) for _ in lattices]
    (folder / "ref").write_text("".join(f"u{n} {' '.join(words)}\n" for n, words in enumerate(references)))
    options = (f"--{name.replace('_', '-')}={weight}" for name, weight in WEIGHTS.items())
    result = lattice_command(folder, "--ref", folder / "ref", *options)
    counts = [0, 0, 0]
    for lattice, reference, line in zip(lattices, references, result.stdout.splitlines(), strict=True):
        paths = [*every_path(lattice)] or [([], 0, 0, [])]
        counts[0] += edit_distance(reference, min(paths, key=total)[0])
        counts[1] += edit_distance(reference, line.split()[1:])
        counts[2] += min(edit_distance(reference, path[0]) for path in paths)
    report = [line for line in result.stderr.splitlines() if "WER" in line]
    assert [int(line.partition("(")[2].split()[0]) for line in report] == counts


def test_tuning_saves_weights_that_repeat_its_result(model, folder):
    lattices = read(folder, *(sausage(f"u{seed}", 4, seed, width=3) for seed in range(8)))
    wanted = model.rescore_lattices(lattices, rnnlm.Search(acoustic_scale=1.0, lm_weight=0.1))
    (folder / "ref").write_text("".join(f"{x.utterance} {' '.join(x.words)}\n" for x in wanted))
    assert "rescored   WER 0.00%" not in lattice_command(folder, "--ref", folder / "ref").stderr
    tuned = lattice_command(folder, "--ref", folder / "ref", "--tune", "--save-weights", folder / "w.toml")
    assert "rescored   WER 0.00%" in tuned.stderr
    assert lattice_command(folder, "--weights", folder / "w.toml").stdout == tuned.stdout
    assert lattice_command(folder, *tuned.stderr.splitlines()[0].split()[1:]).stdout == tuned.stdout
    best = model.rescore_lattices(lattices, model.tune_lattices(lattices, folder / "ref"))
    assert [x.words for x in best] == [line.split()[1:] for line in tuned.stdout.splitlines()]
    with pytest.raises(rnnlm.InputError, match=r"no table \[rescore\]"):
        run("rescore", "--model", folder, "--weights", folder / "w.toml", folder / "ref")

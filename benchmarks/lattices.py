"""Rescoring lattices: rnnlm beside Kaldi's pruned rescorer and beside 1,000-best lists, in one run.

    python benchmarks/lattices.py runs/mine lat.1.gz words.txt old.arpa.gz ref.txt

Kaldi's programs must be on the PATH. Each time is that of whole commands, loading included. Kaldi gets a
job for each core, the old model ready in its binary form, and an LSTM of the model's sizes with random
weights, whose scores it does not normalise. The lists are drawn beforehand, outside the time.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rnnlm.corpus.text import read_lines, read_rows
from rnnlm.formats.lattices.kaldi import read_word_table
from rnnlm.model.file import SavedModel

RNNLM = [sys.executable, "-m", "rnnlm"]


def run(*command: object) -> str:
    """Returns standard error, where both toolkits report."""
    return together([command])


def together(commands: list) -> str:
    with tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        jobs = [
            subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=log, env=environment)
            for command in commands
        ]
        failed = any([job.wait() for job in jobs])  # noqa: C419
        log.seek(0)
        if failed:
            sys.exit(log.read())
        return log.read()


def network_config(saved: SavedModel) -> tuple[str, int]:
    """An nnet3 config with the model's LSTM layers, and its embedding's size."""
    size = embedding = saved.tensors["embedding.weight"].shape[1]
    lines, below = [f"input-node name=input dim={size}"], "input"
    for name, weight in saved.tensors.items():
        if name.endswith("weight_hh"):
            n, hidden = name.partition(".")[0], weight.shape[1]
            lines += [
                f"component name={n}w type=AffineComponent input-dim={size + hidden} output-dim={4 * hidden}",
                f"component name={n} type=LstmNonlinearityComponent cell-dim={hidden}",
                f"component-node name={n}w component={n}w input=Append({below}, IfDefined(Offset({n}h, -1)))",
                f"component-node name={n} component={n} input=Append({n}w, IfDefined(Offset({n}c, -1)))",
                f"dim-range-node name={n}c input-node={n} dim-offset=0 dim={hidden}",
                f"dim-range-node name={n}h input-node={n} dim-offset={hidden} dim={hidden}",
            ]
            size, below = hidden, f"{n}h"
    lines += [
        f"component name=out type=AffineComponent input-dim={size} output-dim={embedding}",
        f"component-node name=out component=out input={below}",
        "output-node name=output input=out",
    ]
    return "\n".join(lines), embedding


def kaldi_jobs(args: argparse.Namespace, work: Path) -> list:
    ids = {word: number for number, word in read_word_table(args.words).items()}
    for marker in ("<s>", "</s>"):
        ids.setdefault(marker, max(ids.values()) + 1)
    markers = f"--bos-symbol={ids['<s>']}", f"--eos-symbol={ids['</s>']}"
    with (work / "old.arpa").open("w") as arpa:
        order = 0
        for line in read_lines(args.old_lm):
            order = int(heading[1]) if (heading := re.match(r"\\(\d+)-grams", line)) else order
            if order and line.strip() and line[0] != "\\":
                score, *fields = line.split()
                line = "\t".join(
                    [score, " ".join(str(ids[word]) for word in fields[:order]), *fields[order:]]
                )
            print(line, file=arpa)
    run("arpa-to-const-arpa", *markers, work / "old.arpa", work / "old.carpa")

    config, size = network_config(SavedModel.read(args.model))
    (work / "config").write_text(config)
    run("nnet3-init", work / "config", work / "final.raw")
    embedding = np.random.default_rng(0).normal(0, 0.1, (max(ids.values()) + 1, size)).astype("<f4")
    shape = b"".join(b"\4" + length.to_bytes(4, "little") for length in embedding.shape)
    (work / "embedding").write_bytes(b"\0BFM " + shape + embedding.tobytes())

    run("lattice-copy", f"ark:gzip -cdf {args.lattices}|", f"ark,scp:{work}/all.ark,{work}/all.scp")
    entries, jobs = (work / "all.scp").read_text().splitlines(keepends=True), []
    for job in range(args.threads):
        (work / f"{job}.scp").write_text("".join(entries[job :: args.threads]))
        options = f"--acoustic-scale={args.acoustic_scale}", f"--lattice-compose-beam={args.kaldi_beam}"
        files = [work / name for name in ("old.carpa", "embedding", "final.raw")]
        program = ["lattice-lmrescore-kaldi-rnnlm-pruned", "--use-const-arpa", "--max-ngram-order=4"]
        jobs.append([*program, *markers, *options, *files, f"scp:{work}/{job}.scp", f"ark:{work}/{job}.ark"])
    return jobs


def nbest_options(args: argparse.Namespace, work: Path) -> list:
    scale, words = f"--acoustic-scale={args.acoustic_scale}", read_word_table(args.words)
    run("lattice-to-nbest", scale, "--n=1000", f"ark:{work}/all.ark", f"ark:{work}/nbest.ark")
    tables = (f"ark,t:{work}/{name}" for name in ("alignments", "ids", "graph", "acoustic"))
    run("nbest-to-linear", f"ark:{work}/nbest.ark", *tables)
    lines = (" ".join([key, *(words[int(x)] for x in ids)]) for _, (key, *ids) in read_rows(work / "ids"))
    (work / "nbest").write_text("\n".join(lines), encoding="utf-8")
    costs = f"--cost={work}/acoustic:{args.acoustic_scale}", f"--cost={work}/graph:0.5"
    return ["rescore", *costs, "--lm-weight=0.5", work / "nbest"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("model", "lattices", "words", "old_lm", "ref"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--acoustic-scale", type=float, default=0.1)
    parser.add_argument("--word-penalty", type=float, default=0.0)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kaldi-beam", type=float, default=8)
    parser.add_argument(
        "--nbest-program", help="another rnnlm to rescore the lists, such as an older release"
    )
    parser.add_argument("--peers", nargs="*", choices=["kaldi", "nbest"], default=["kaldi", "nbest"])
    args = parser.parse_args()

    shared = [f"--model={args.model}", f"--ref={args.ref}", f"--word-penalty={args.word_penalty}"]
    shared += ["--device=cpu", f"--threads={args.threads}"]
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        ours = [
            *RNNLM,
            "lattice",
            *shared,
            f"--words={args.words}",
            f"--acoustic-scale={args.acoustic_scale}",
        ]
        ours += [f"--old-lm={args.old_lm}", f"--out={work}/out.ark", args.lattices]
        ways = {f"lattice, {name}": [[*ours, f"--precision={name}"]] for name in ("float32", "bfloat16")}
        for commands in ways.values():
            together(commands)  # fills the cache of kernels
        kaldi = kaldi_jobs(args, work)
        if "kaldi" in args.peers:
            ways[f"Kaldi, order 4, beam {args.kaldi_beam:g}"] = kaldi
        if "nbest" in args.peers:
            program = [args.nbest_program] if args.nbest_program else RNNLM
            ways["1,000-best, bfloat16"] = [
                [*program, *nbest_options(args, work), *shared, "--precision=bfloat16"]
            ]

        print("| way | errors | seconds | times the first row's |", "|---" * 4 + "|", sep="\n")
        seconds = []
        for name, commands in ways.items():
            started = time.perf_counter()
            errors = re.search(r"rescored .*\(([\d,]+) errors", together(commands))
            seconds.append(time.perf_counter() - started)
            times = f"{seconds[-1]:.2f} | {seconds[-1] / seconds[0]:.2f}"
            print(f"| {name} | {errors[1] if errors else ''} | {times} |", flush=True)


if __name__ == "__main__":
    main()

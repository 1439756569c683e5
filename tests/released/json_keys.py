"""Runs every command with `--json` on small files, for the keys that it gives."""

import contextlib
import io
import json
import shlex
import tempfile
from pathlib import Path

from graphmill.cli.app import make_app

RUNS = """
generate --nodes 60 --edges 600 -o made
convert edges.csv -o graph
info graph
split graph -o parts
sample graph --fanout 2,2 -o batches
embed parts/train --dim 4 --epochs 1 -o vectors
word2vec text.txt --dim 4 --epochs 1 -o words
similar vectors 1
evaluate vectors --labels labels.csv --edges parts/test --graph parts/train
export vectors -o vectors.csv
report vectors -o report.html
links parts/train --dim 4 --epochs 1 -o links
factorize ratings.csv --epochs 1 --test ratings.csv -o model
evaluate model ratings.csv
split ratings.csv --ratings -o held
recommend model 1
predict model ratings.csv -o predicted.csv
ctr clicks.csv --epochs 1 --test clicks.csv -o clicks
doctor
"""


def write_inputs():
    pairs = [(a, b) for a in range(30) for b in range(a) if (a + b) % 3]
    for name, lines in {
        "edges.csv": ["source,target", *(f"{a},{b}" for a, b in pairs)],
        "labels.csv": ["node,label", *(f"{node},c{node % 2}" for node in range(30))],
        "ratings.csv": ["user,item,rating", *(f"{a},{b},{1 + a * b % 5}" for a, b in pairs)],
        "clicks.csv": ["clicked,user,ad", *(f"{a % 2},u{a},ad{b}" for a, b in pairs)],
        "text.txt": ["cat dog bird fish"] * 50,
    }.items():
        Path(name).write_text("\n".join(lines) + "\n")


def json_keys():
    """Yields (command, key)."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs()
        for words in map(shlex.split, RUNS.strip().splitlines()):
            with contextlib.redirect_stdout(io.StringIO()) as out:
                make_app(words[:1])([*words, "--json", "--quiet"], standalone_mode=False)
            yield from ((words[0], key) for key in json.loads(out.getvalue()))

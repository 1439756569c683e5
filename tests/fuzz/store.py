"""Opens and uses damaged saves: python -m tests.fuzz.store SECONDS [SEED]

Checksums are made to fit, so that the damage reaches the checks behind them. Each save must work
or give an InputError, soon, under a memory cap and with bounds checks on.
"""

import faulthandler
import json
import logging
import os
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from pathlib import Path

os.environ["NUMBA_BOUNDSCHECK"] = "1"

import numpy as np

import graphmill as gm
from graphmill import store
from graphmill.store.manifest import checksum, listed_parts, manifest_bytes
from tests.released import saves

MEMORY_CAP = 4 << 30
SECONDS_PER_SAVE = 300
ODD_VALUES = [
    None,
    True,
    0,
    1,
    -1,
    7,
    2**31,
    2**63,
    10**30,
    0.5,
    float("nan"),
    "",
    "x",
    [],
    {},
    [[]],
    [1],
]


def places(value):
    for key in (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


def damage(folder, rng):
    manifest = json.loads((folder / store.MANIFEST).read_text())
    if rng.random() < 0.5:
        part = rng.choice(listed_parts(manifest))
        data = bytearray((folder / part["file"]).read_bytes())
        start = (
            128 if part["file"].endswith("npy") and len(data) > 128 and rng.random() < 0.9 else 0
        )
        for _ in range(rng.choice((1, 1, 2, 8))):
            data[rng.randrange(start, len(data))] = rng.choice(
                (0, 1, 2, 127, 128, 255, rng.randrange(256))
            )
        (folder / part["file"]).write_bytes(data)
        part["crc32"] = zlib.crc32(data)
    else:
        holder, key = rng.choice(list(places(manifest if rng.random() < 0.3 else manifest["meta"])))
        if rng.random() < 0.2:
            del holder[key]
        elif type(holder[key]) is int and rng.random() < 0.5:
            holder[key] += rng.choice((-1, 1, 16))
        else:
            holder[key] = rng.choice(ODD_VALUES)
    manifest["crc32"] = checksum(manifest)
    (folder / store.MANIFEST).write_bytes(manifest_bytes(manifest))


def use(folder):
    if folder.name.endswith("-checkpoints"):
        saves.train(folder.name.removesuffix("-checkpoints"), folder, epochs=3)
    else:
        opened = gm.load(folder)
        opened.describe()
        saves.seen_in(opened)


def main(seconds, seed=0):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("ignore")
    logging.getLogger("graphmill").setLevel(logging.ERROR)
    originals = sorted(path for path in saves.HERE.glob("format-*/*") if path.is_dir())
    scratch, rng, failures, tried, refused = Path(tempfile.mkdtemp()), random.Random(seed), {}, 0, 0
    for original in originals:
        use(
            Path(
                shutil.copytree(original, scratch / "sound" / original.parent.name / original.name)
            )
        )
    deadline = time.process_time() + seconds
    while time.process_time() < deadline:
        tried, original = tried + 1, rng.choice(originals)
        folder = Path(shutil.copytree(original, scratch / str(tried) / original.name))
        damage(next(folder.rglob(store.MANIFEST)).parent, rng)
        faulthandler.dump_traceback_later(SECONDS_PER_SAVE, exit=True)
        try:
            with np.errstate(all="ignore"):
                use(folder)
        except gm.InputError:
            refused += 1
        except Exception as error:
            place = [
                f
                for f in traceback.extract_tb(error.__traceback__)
                if "site-packages" not in f.filename
            ][-1]
            if failures.setdefault((place.filename, place.lineno), folder) == folder:
                print(f"{folder}: {error!r:.150} at {place.filename}:{place.lineno}", flush=True)
                continue
        shutil.rmtree(folder.parent)
    print(f"{tried:,} saves: {refused:,} refused, {len(failures)} kinds of failure")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

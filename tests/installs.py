"""Installs graphmill as users do, and runs all four jobs from each install.

`python tests/installs.py` takes some minutes, on Linux. It installs the last commit twice: as a
wheel, and from a git URL. Each goes into a fresh environment without torch, with no compiler on the
path, and runs outside the checkout: first as it is, then read-only and without a writable home.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Root may write anywhere, unless it gives up that right.
UNPRIVILEGED = ["--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def run_jobs():
    """Runs under the installed interpreter. The data is two groups that never mix."""
    import importlib.util
    import json

    import numpy as np

    import graphmill as gm

    def command(line):
        return json.loads(subprocess.check_output(["graphmill", *line.split(), "--json", "-q"]))

    assert Path(gm.__file__).is_relative_to(sys.prefix)
    assert not importlib.util.find_spec("torch")
    assert not any(map(shutil.which, ["cc", "gcc", "clang", "as", "ld"]))
    left, right = np.random.default_rng(0).integers(200, size=(2, 20_000))
    same = left % 2 == right % 2
    np.savetxt("edges.csv", np.c_[left, right][same], "%d", ",")
    np.savetxt("ratings.csv", np.c_[left, right, 1 + 4 * same], "%d", ",")
    rows = np.c_[left % 2, left, right]
    np.savetxt("clicks.csv", rows, "%d,u%d,i%d", header="clicked,user,item", comments="")

    assert command("sample edges.csv --fanout 5")["edges"] == 200 * 5
    command("embed edges.csv -o vectors --dim 16")
    assert all(node % 2 for node, _ in gm.load("vectors").most_similar(7))
    assert command("factorize ratings.csv -o model --rank 8")["train_rmse"] < 0.5
    assert command("ctr clicks.csv --label clicked --test clicks.csv -o ctr")["test_auc"] > 0.95
    table = gm.EmbeddingTable(16, gm.SGD(0.5))
    before = table.pull([2**63])
    table.push([2**63], np.ones((1, 16)))
    table.save("table")
    assert np.allclose(gm.load("table").pull([2**63]), before - 0.5)


def try_install(requirement, folder):
    venv, home = folder / "venv", folder / "home"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    home.mkdir()
    (venv / "bin" / "git").symlink_to(shutil.which("git"))
    pip = [venv / "bin" / "pip", "install", "--quiet", requirement]
    subprocess.run(pip, check=True, env=os.environ | {"PATH": str(venv / "bin")})
    script = shutil.copy(__file__, home)

    def jobs(name, *prefix):
        (folder / name).mkdir()
        environment = {"PATH": str(venv / "bin"), "HOME": str(home)}
        line = [*prefix, venv / "bin" / "python", script, "jobs"]
        subprocess.run(line, check=True, cwd=folder / name, env=environment)
        print(f"{folder.name}, {name}: all four jobs ran", flush=True)

    jobs("writable")
    shutil.rmtree(home / ".cache")
    prefix = [shutil.which("setpriv"), *UNPRIVILEGED] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", venv, home], check=True)
    try:
        for place in (venv, home):
            assert subprocess.run([*prefix, "test", "-w", place]).returncode, f"{place} is writable"
        jobs("read-only", *prefix)
    finally:
        subprocess.run(["chmod", "-R", "u+w", venv, home], check=True)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        clone, wheels = Path(scratch, "clone"), Path(scratch, "wheels")
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", wheels, clone]
        subprocess.run(build, check=True)
        try_install(next(wheels.glob("graphmill-*-py3-none-any.whl")), Path(scratch, "wheel"))
        try_install(f"git+{clone.as_uri()}", Path(scratch, "git"))


if __name__ == "__main__":
    run_jobs() if sys.argv[1:] == ["jobs"] else main()

"""docs/tutorial.md, run as written."""

import csv
import runpy
from pathlib import Path

import torch

from tests.test_docs import ROOT, examples


def test_the_tutorial_predicts_topics_under_the_papers_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = runpy.run_path(ROOT / "examples" / "make_papers.py")
    torch.manual_seed(0)
    script, scoring = examples(ROOT / "docs" / "tutorial.md")
    exec(script + scoring, {})

    truth = {str(id): made["TOPICS"][t] for id, t in zip(made["ids"], made["topic"], strict=True)}
    papers, predictions = (
        list(csv.DictReader(Path(name).read_text().splitlines()))
        for name in ("papers.csv", "predictions.csv")
    )
    predicted = {row["id"]: row["topic"] for row in predictions}
    unseen = [row["id"] for row in papers if not row["topic"] or row["split"] != "train"]
    assert predicted.keys() == truth.keys()
    # The words alone give about 0.6.
    assert sum(predicted[id] == truth[id] for id in unseen) > 0.9 * len(unseen)

    _, _, before, _, after = script.split("\n\n")
    assert len((before + "\n" + after).splitlines()) <= 8

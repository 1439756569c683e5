"""A model's scores as lines for people, each beside its baselines."""

import math
from typing import Any

from graphmill.base.messages import counted

_BASELINES = {"popularity_ndcg": "popularity", "recent_popularity_ndcg": "recent popularity"}
_BASELINES |= {"own_items_ndcg": "each user's own items"}
_LINK_BASELINES = {"degree_product": "degree product", "adamic_adar": "Adamic-Adar"}
_LINK_BASELINES |= {"commonest": "commonest answers"}
_WORSE = "; the model does worse"


def score_lines(title: str, scores: dict[str, float], k: int, repeats: bool = False) -> list[str]:
    """`scores` are named as `Recommender.evaluate` names them."""
    lines = []
    if "rmse" in scores:
        lines.append(f"{title} RMSE {scores['rmse']:.4f}")
        if "biases_rmse" in scores:
            lines[-1] += f" (the biases alone: {scores['biases_rmse']:.4f})"
            if _is_above(scores["rmse"], scores["biases_rmse"]):
                lines[-1] += _WORSE
    if not math.isnan(ndcg := scores.get("ndcg", math.nan)):
        theirs = {said: scores[name] for name, said in _BASELINES.items() if name in scores}
        beside = ", ".join(f"{said}: {value:.4f}" for said, value in theirs.items())
        lines.append(f"{title} recall at {k} {scores['recall']:.4f}, NDCG {ndcg:.4f} ({beside})")
        if _is_above(max(theirs.values()), ndcg):
            lines[-1] += _WORSE
            if "rmse" in scores:
                lines.append("For the best lists, rather than ratings, train with --method als")
    if cold := scores.get("cold_pairs"):
        lines.append(f"{cold:,} of {scores['pairs']:,} pairs have an unseen user or item")
        name, said = ("rmse_warm", "RMSE") if "rmse" in scores else ("ndcg_warm", "NDCG")
        if not math.isnan(scores.get(name, math.nan)):
            lines[-1] += f" ({said} {scores[name]:.4f} without them)"
    if seen := scores.get("seen_pairs"):
        fate = "count as repeats" if repeats else "are left out of the lists"
        lines.append(f"{seen:,} pairs were in the training data too, and {fate}")
    return lines


def link_score_lines(title: str, scores: dict[str, float]) -> list[str]:
    """`scores` are named as `LinkModel.evaluate` names them."""
    lines = []
    for name, said in {"mrr": "MRR", "hits_at_10": "hits at 10", "auc": "AUC"}.items():
        if not math.isnan(scores.get(name, math.nan)):
            lines.append(f"{title} {said} {_beside(scores, name, _LINK_BASELINES)}")
    if unknown := scores.get("unknown_edges"):
        lines.append(
            f"{unknown:,} of {scores['edges']:,} edges have an unknown node or type, and count as "
            f"misses (MRR {scores['mrr_known']:.4f} without them)"
        )
    if seen := scores.get("seen_edges"):
        lines.append(f"Left out: {counted(int(seen), 'more edge')} that the training graph has too")
    return lines


def click_score_line(title: str, scores: dict[str, float]) -> str:
    """`scores` are named as `ClickModel.evaluate` names them."""
    if math.isnan(scores["auc"]):
        return f"{title} log loss {scores['logloss']:.4f}. There is no AUC: all labels are equal."
    line = f"{title} AUC {scores['auc']:.4f}, log loss {scores['logloss']:.4f}"
    if (base := scores.get("base_rate_logloss")) is None:
        return line
    return f"{line} (base rate: 0.5, {base:.4f}){_WORSE * _is_above(scores['logloss'], base)}"


def prediction_lines(scores: dict[str, float]) -> list[str]:
    """`scores` are from the `predict_file` of a click model, a link model or a recommender."""
    if "logloss" in scores:
        return [click_score_line("Test", scores)]
    if "unknown_pairs" not in scores:
        return score_lines("Test", scores, k=0)
    lines = link_score_lines("Test", scores)
    if unknown := scores["unknown_pairs"]:
        lines.append(
            f"{unknown:,} of {scores['pairs']:,} pairs have an unknown node or type, and no score"
        )
    return lines


def vector_score_lines(scores: dict[str, Any]) -> list[str]:
    """`scores` are named as `graphmill.evaluate` names them."""
    lines = []
    if "micro_f1" in scores:
        commonest = {"commonest": "the commonest class"}
        lines += [
            f"On {counted(scores['labelled_nodes'], 'node')} in {scores['classes']:,} classes:",
            f"Micro-F1 {_beside(scores, 'micro_f1', commonest)}",
            f"Macro-F1 {_beside(scores, 'macro_f1', commonest)}",
        ]
    if "auc" in scores:
        hits = [name for name in scores if name.startswith("hits_at_")]
        lines += [
            f"On {counted(scores['edges'], 'held-out edge')} and "
            f"{counted(scores['negatives'], 'unlinked pair')}:",
            f"AUC {_beside(scores, 'auc', _LINK_BASELINES)}",
            *(f"{name.replace('_', ' ').capitalize()} {scores[name]:.4f}" for name in hits),
        ]
    if "spearman" in scores:
        lines += [
            f"On {counted(scores['word_pairs'], 'word pair')}:",
            f"Spearman's correlation {scores['spearman']:.4f} (chance: 0)",
        ]
    return lines


def _beside(scores: dict[str, float], name: str, baselines: dict[str, str]) -> str:
    """A score of which more is better, and those of the baselines that were scored."""
    keys = {spoken: f"{baseline}_{name}" for baseline, spoken in baselines.items()}
    theirs = {spoken: scores[key] for spoken, key in keys.items() if key in scores}
    if not theirs:
        return f"{scores[name]:.4f}"
    beside = ", ".join(f"{spoken}: {value:.4f}" for spoken, value in theirs.items())
    is_worse = _is_above(max(theirs.values()), scores[name])
    return f"{scores[name]:.4f} ({beside}){_WORSE * is_worse}"


def _is_above(score: float, other: float) -> bool:
    return round(score, 4) > round(other, 4)

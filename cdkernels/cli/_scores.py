"""Prints the scores of `train` and `evaluate`."""

import json
from typing import Any


def results_table(results: dict[str, Any]) -> str:
    domains = list(dict.fromkeys(domain for row in results.values() for domain in row))
    rows = [["mAP / single-shot rank-1, %", *domains]]
    for pipeline, row in results.items():
        pairs = [(100 * row[name]["mAP"], 100 * row[name]["single_shot_rank1"]) for name in domains]
        rows.append([pipeline, *(f"{mean_ap:.1f} / {rank1:.1f}" for mean_ap, rank1 in pairs)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _report(scores: dict[str, Any]) -> str:
    if "pipelines" in scores:
        return results_table(scores["pipelines"])
    if "class_recall" not in scores:
        return "  ".join(f"{name} {v:.1%}" for name, v in scores.items() if isinstance(v, float))
    recalls = "  ".join(f"{name} {recall:.1%}" for name, recall in scores["class_recall"].items())
    return (
        f"accuracy {scores['accuracy']:.1%}\n"
        f"mean recall of the classes present {scores['balanced_accuracy']:.1%}\n"
        f"recall by class: {recalls}"
    )


def print_scores(scores: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(scores))
    elif scores:
        print(_report(scores))

"""A classifier's results class by class, as numbers and as text."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from bspmpi.text import aligned, printable

_MOST_CLASSES_IN_A_MATRIX, _MOST_CLASSES_DRAWN = 2048, 24
_MISTAKES_LISTED = 15
_SCORES = ("precision", "recall", "f1")

Pairs = Counter[tuple[int, int]]
"""How often each true class got each prediction."""


def class_scores(pairs: Pairs, names: Sequence[str]) -> dict[str, Any]:
    true, guessed = np.array(list(pairs)).T
    counts, size = np.array(list(pairs.values())), len(names)
    support, predicted = (np.bincount(x, counts, size) for x in (true, guessed))
    right = np.bincount(true, counts * (true == guessed), size)
    divisors = predicted, support, (predicted + support) / 2
    scores = {name: right / np.maximum(x, 0.5) for name, x in zip(_SCORES, divisors, strict=True)}
    matrix = None
    if size <= _MOST_CLASSES_IN_A_MATRIX:
        matrix = np.zeros((size, size), int)
        matrix[true, guessed] = counts
    seen = (support + predicted) > 0
    return {
        "classes": [
            {"name": name, "samples": int(support[k]), **{x: scores[x][k] for x in _SCORES}}
            for k, name in enumerate(names)
        ],
        "macro": {name: values[seen].mean() for name, values in scores.items()},
        "confusion": None if matrix is None else matrix.tolist(),
    }


def scores_text(scores: dict[str, Any], pairs: Pairs) -> str:
    names = [printable(entry["name"]) for entry in scores["classes"]]
    rows = [
        [name, *(f"{entry[x]:.4f}" for x in _SCORES), f"{entry.get('samples', '')}"]
        for name, entry in [*zip(names, scores["classes"], strict=True), ("mean", scores["macro"])]
    ]
    parts = [aligned([["class", "precision", "recall", "F1", "samples"], *rows])]
    if len(names) <= _MOST_CLASSES_DRAWN:
        short = max(map(len, names)) <= 8
        heads = names if short else [f"({k})" for k in range(len(names))]
        sides = names if short else [f"{x} {name}" for x, name in zip(heads, names, strict=True)]
        body = [[x, *map(str, row)] for x, row in zip(sides, scores["confusion"], strict=True)]
        parts.append("confusion matrix: a row for each true class, a column for each prediction")
        parts[-1] += "\n" + aligned([["", *heads], *body])
    else:
        wrong = Counter({pair: n for pair, n in pairs.items() if pair[0] != pair[1]})
        body = [[names[a], names[b], str(n)] for (a, b), n in wrong.most_common(_MISTAKES_LISTED)]
        parts.append("the commonest mistakes (--json has the whole confusion matrix)")
        parts[-1] += "\n" + aligned([["true", "predicted", "samples"], *body])
    if len(guessed := {guess for _, guess in pairs}) == 1:
        parts.append(
            f"warning: every prediction is one class, {names[guessed.pop()]}. Unless the data "
            "has no other, the model has not learnt, or this data is unlike its own."
        )
    return "\n\n".join(parts)

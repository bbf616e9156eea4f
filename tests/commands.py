"""Runs `evaluate`, `predict` and `prepare` in this process, and returns what they wrote."""

import json
import tempfile
from pathlib import Path

import numpy as np

import bspmpi.data
from bspmpi.cluster import join
from bspmpi.commands.evaluate import evaluate
from bspmpi.commands.predict import predict
from bspmpi.options import EvaluateOptions, PredictOptions


def evaluated(run, **options):
    """What `evaluate --json` writes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scores.json")
        evaluate(join(), EvaluateOptions.of({"run": run, "json": path, **options}))
        return json.loads(path.read_text())


def predicted(run, *files, **options):
    """What `predict --json` writes: an entry for each sample."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "predictions.json")
        files = [str(file) for file in files]
        predict(PredictOptions.of({"run": run, "files": files, "json": path, **options}))
        return json.loads(path.read_text())


def probabilities(run, *files, **options):
    """`predict`'s probabilities, with a row for each sample and the run's classes in order."""
    names = bspmpi.load(run).class_names
    rows = []
    for entry in predicted(run, *files, top=len(names), **options):
        by_name = {guess["class"]: guess["probability"] for guess in entry["top"]}
        rows.append([by_name[name] for name in names])
    return np.array(rows)


def prepared(source, out, *arguments):
    """Runs `prepare`, which must succeed, and returns `out`."""
    assert bspmpi.data.main(["prepare", str(source), str(out), *map(str, arguments)]) == 0
    return out

"""`evaluate`: a trained model's metrics on any split, on any number of ranks."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bspmpi.cluster.devices import check_device
from bspmpi.cluster.ranks import Cluster
from bspmpi.compiler.rewriting import Target
from bspmpi.errors import UsageError, printable
from bspmpi.exchanger.strategy import parse_exchange
from bspmpi.files import check_output, write_json
from bspmpi.loaders.data import Data
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.sources import chosen_split, open_dataset, open_source
from bspmpi.loaders.views import View
from bspmpi.model import Batch
from bspmpi.options import EvaluateOptions, TrainOptions
from bspmpi.storage.weights import load
from bspmpi.text import aligned, counted, facts_text
from bspmpi.training import startup
from bspmpi.training.evaluation import Validator, predictions
from bspmpi.training.state import TrainState, trained_state

_MOST_CLASSES_IN_A_MATRIX, _MOST_CLASSES_DRAWN, _MOST_CLASSES_LISTED = 2048, 24, 50
_WORST_LISTED = 15
_SCORES = ("precision", "recall", "f1")

Pairs = Counter[tuple[int, int]]
"""How often each true class got each prediction."""


def evaluate(cluster: Cluster, options: EvaluateOptions) -> None:
    if not (run := options.run):
        raise UsageError("name a RUN: its folder, or a checkpoint. See --help.")
    if json_path := options.json:
        cluster.from_first(lambda: check_output(json_path, "JSON results"))
    startup.start_devices(cluster)
    check_device(cluster)
    trained = cluster.from_first(lambda: load(run, best=options.best))
    header, config, own_data = trained.header, trained.header.config, not options.data
    saved = cluster.from_first(
        lambda: startup.trained_options(header, options, own_data, cluster.say)
    )
    with startup.start_loader(cluster, options.loaders) as loader:
        dataset = cluster.from_first(lambda: _open(loader, saved, options), cluster.node)
        model, data = startup.trained_model(
            saved, header.data, loader, dataset if own_data else None
        )
        view, source = cluster.from_first(lambda: _view(dataset, data, options), cluster.node)
        own_size = math.ceil((options.batch_size or 0) / cluster.size) or config.micro_batch_size
        batch_size = min(own_size, view.count) * cluster.size
        sampler = Sampler(view.count, batch_size, config.seed, cluster.rank, cluster.size, False)
        batches = loader.stream(view, sampler)
        batches.start(range(1))
        batch = jax.tree.map(np.array, batches.peek())
        state = jax.device_put(trained_state(model, trained.weights, batch, str(trained.path)))

        def label_and_guess(state: TrainState, batch: Batch) -> jax.Array:
            guess = predictions(model, state, batch)["probabilities"].argmax(-1)
            return jnp.stack([batch["label"], guess], axis=1)

        classifies = bool(model.labels and model.predict)
        transport = parse_exchange("ar").open(cluster).transport
        validator = Validator(
            model,
            Target.of(saved, jax.default_backend()),
            transport,
            batches,
            state,
            label_and_guess if classifies else None,
        )
        facts = {"weights": f"{trained.path}", "data": f"{source}: {counted(view.count, 'sample')}"}
        cluster.say(facts_text(facts))
        metrics = validator(state)
        assert metrics

    cluster.say("\n" + facts_text({k: f"{x:#.4g}" for k, x in metrics.items() if k != "samples"}))
    results: dict[str, Any] = {"checkpoint": str(trained.path), "step": trained.step}
    results |= {name: x if math.isfinite(x) else None for name, x in metrics.items()}
    if classifies:
        own = Counter(map(tuple, np.concatenate(validator.collected).tolist()))
        pairs: Pairs = sum(cluster.all_gather(own), Counter())
        if cluster.rank == 0:
            scores = _class_scores(pairs, trained.class_names)
            results |= scores
            cluster.say("\n" + _scores_text(scores, pairs))
    if not math.isfinite(metrics["loss"]):
        cluster.say("\nwarning: the loss is not finite, so some of these figures mean nothing.")
    if json_path:
        cluster.from_first(lambda: write_json(json_path, results))


def _open(loader: Loader, saved: TrainOptions, given: EvaluateOptions) -> Dataset:
    if given.data:
        return loader.call(open_source, given.data, given.split == "test")
    return loader.call(open_dataset, saved.data, saved.val_data, given.split == "test")


def _view(dataset: Dataset, data: Data, given: EvaluateOptions) -> tuple[View, str]:
    """The split to measure, and words for it."""
    options, split = data.options, chosen_split(dataset, given.split, given.images, given.labels)
    arrays = {x: getattr(given, x) for x in ("images", "labels", "layout") if x in given.given}
    if given.data:
        options = dataclasses.replace(options, images=None, labels=None, layout=None)
    elif split == "train" and given.split != "train" and (dataset.unsplit or not arrays):
        raise UsageError(
            f"the run has no {given.split or 'validation'} data. Pass --data with what to measure, "
            "or --split train."
        )
    view = data.view_of(dataset, split, dataclasses.replace(options, **arrays))
    source = f"all of {dataset.name}" if dataset.unsplit else dataset.title_of(split)
    known = data.spec.splits.get(split)
    if known and not (given.data or arrays) and known.difference(data.fingerprint_of(view)):
        source += ", which has changed since the run used it"
    return view, source


def _class_scores(pairs: Pairs, class_names: Sequence[str]) -> dict[str, Any]:
    from sklearn import metrics  # It takes a second to import.

    (true, guessed), counts = np.array(list(pairs)).T, list(pairs.values())
    # A network may have more outputs than the data has classes.
    names = [*class_names, *map(str, range(len(class_names), guessed.max() + 1))]
    how = {"labels": np.arange(len(names)), "sample_weight": counts}
    *values, support = metrics.precision_recall_fscore_support(
        true, guessed, average=None, zero_division=0, **how
    )
    scores, occur = dict(zip(_SCORES, values, strict=True)), np.union1d(true, guessed)
    matrix = None
    if len(names) <= _MOST_CLASSES_IN_A_MATRIX:
        matrix = metrics.confusion_matrix(true, guessed, **how).tolist()
    return {
        "classes": [
            {"name": name, "samples": int(support[k]), **{x: scores[x][k] for x in _SCORES}}
            for k, name in enumerate(names)
        ],
        "macro": {name: values[occur].mean() for name, values in scores.items()},
        "confusion": matrix,
    }


def _scores_text(scores: dict[str, Any], pairs: Pairs) -> str:
    names = [printable(entry["name"]) for entry in scores["classes"]]
    entries, heading = list(zip(names, scores["classes"], strict=True)), ""
    if len(entries) > _MOST_CLASSES_LISTED:
        occurring = [(name, entry) for name, entry in entries if entry["samples"]]
        entries = sorted(occurring, key=lambda pair: pair[1]["f1"])[:_WORST_LISTED]
        heading = "the classes with the lowest F1 (--json has them all)\n"
    rows = [
        [name, *(f"{entry[x]:.4f}" for x in _SCORES), f"{entry.get('samples', '')}"]
        for name, entry in [*entries, ("mean", scores["macro"])]
    ]
    parts = [heading + aligned([["class", "precision", "recall", "F1", "samples"], *rows])]
    if len(names) <= _MOST_CLASSES_DRAWN:
        heads = sides = names
        if max(map(len, names)) > 8:
            heads = [f"({k})" for k in range(len(names))]
            sides = [f"{head} {name}" for head, name in zip(heads, names, strict=True)]
        body = [[x, *map(str, row)] for x, row in zip(sides, scores["confusion"], strict=True)]
        heading = "confusion matrix: a row for each true class, a column for each prediction\n"
        parts.append(heading + aligned([["", *heads], *body]))
    else:
        wrong = Counter({pair: n for pair, n in pairs.items() if pair[0] != pair[1]})
        body = [[names[a], names[b], str(n)] for (a, b), n in wrong.most_common(_WORST_LISTED)]
        heading = "the commonest mistakes\n"
        parts.append(heading + aligned([["true", "predicted", "samples"], *body]))
    guessed = {guess for _, guess in pairs}
    if len(guessed) == 1:
        parts.append(
            f"warning: every prediction is one class, {names[guessed.pop()]}. Unless the data "
            "has no other, the model has not learnt, or this data is unlike its own."
        )
    return "\n\n".join(parts)

"""One evaluation, on any number of ranks."""

import dataclasses
import math
from collections import Counter
from contextlib import closing
from typing import Any

import jax
import numpy as np

from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.ranks import Cluster
from bspmpi.compiler.xla import keep_compiled_code
from bspmpi.errors import UsageError
from bspmpi.exchanger.strategy import parse_exchange
from bspmpi.inference.rebuilding import Rebuilt, write_json
from bspmpi.inference.scores import Pairs, class_scores, scores_text
from bspmpi.loaders import held_out
from bspmpi.loaders.loader import Loader
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.sources import open_data, open_held_out
from bspmpi.loaders.views import View
from bspmpi.loaders.worker import Batches
from bspmpi.options import DataOptions, EvaluateOptions
from bspmpi.storage.weights import load
from bspmpi.text import counted, facts_text
from bspmpi.training.validation import Validator


def evaluate(cluster: Cluster, options: EvaluateOptions) -> None:
    if not (run := options.run):
        raise UsageError("name a RUN: its folder, or a checkpoint. See --help.")
    claim_devices(cluster)
    keep_compiled_code(cluster.node.rank == 0)
    trained = cluster.from_first(lambda: load(run, best=options.best))
    watch = cluster.watchdog.waiting_for_loader
    with closing(Loader(f"rank {cluster.rank}", options.loaders, watch)) as loader:
        rebuilt = Rebuilt(trained, options, loader)
        view, source = cluster.from_first(lambda: _view(loader, rebuilt, options), cluster.node)
        batch = options.batch_size or rebuilt.local_batch * cluster.size
        batch = math.ceil(batch / cluster.size) * cluster.size
        sampler = Sampler(
            view.count, batch, rebuilt.options.seed, cluster.rank, cluster.size, False
        )
        batches = loader.stream(Batches(view, sampler))
        batches.start(range(1))
        state = jax.device_put(rebuilt.state(jax.tree.map(np.array, batches.peek())))
        transport, model = parse_exchange("ar").open(cluster).transport, rebuilt.model
        validator = Validator(model, transport, batches, sampler, state, bool(model.classifier))
        facts = {"weights": f"{trained.path}", "data": f"{source}: {counted(view.count, 'sample')}"}
        cluster.say(facts_text(facts))
        metrics = validator(state)
        assert metrics

    cluster.say("\n" + facts_text({k: f"{x:#.4g}" for k, x in metrics.items() if k != "samples"}))
    results: dict[str, Any] = {"checkpoint": str(trained.path), "step": trained.step}
    results |= {name: x if math.isfinite(x) else None for name, x in metrics.items()}
    if model.classifier:
        own = Counter(map(tuple, np.concatenate(validator.guesses).tolist()))
        pairs: Pairs = sum(cluster.all_gather(own), Counter())
        results |= (scores := class_scores(pairs, _class_names(rebuilt, pairs)))
        cluster.say("\n" + scores_text(scores, pairs))
    if not math.isfinite(metrics["loss"]):
        cluster.say("\nwarning: the loss is not finite, so some of these figures mean nothing.")
    if path := options.json:
        cluster.from_first(lambda: write_json(path, results))


def _view(loader: Loader, rebuilt: Rebuilt, given: EvaluateOptions) -> tuple[View, str]:
    options = rebuilt.options.only(DataOptions)
    if given.data:
        data = loader.call(open_held_out, given.data)
        options = dataclasses.replace(options, images=None, labels=None, layout=None)
    else:
        data = loader.call(open_data, options.data, options.val_data)
        if not data.val:
            raise UsageError("the run had no validation data. Pass --data with what to measure.")
    named = {x: getattr(given, x) for x in ("images", "labels", "layout") if getattr(given, x)}
    options = dataclasses.replace(options, **named)
    source = f"the validation split of {data.name}" if data.val else f"all of {data.name}"
    if rebuilt.model.images or rebuilt.model.classifier:
        labelled = bool(rebuilt.model.classifier)
        return loader.call(held_out.view_of, data, options, rebuilt.preprocessing, labelled), source
    wide = bool(jax.config.values["jax_enable_x64"])
    return loader.call(held_out.plain_view, data, options, rebuilt.shapes, wide), source


def _class_names(rebuilt: Rebuilt, pairs: Pairs) -> list[str]:
    """A network may have more outputs than the data has classes."""
    names = rebuilt.trained.class_names
    count = max(map(max, pairs)) + 1
    return [*names, *map(str, range(len(names), count))]

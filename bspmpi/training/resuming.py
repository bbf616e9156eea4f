"""Settles a run's options, and refuses a resume that would make it another run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bspmpi.cluster.ranks import Cluster
from bspmpi.errors import UsageError
from bspmpi.options import TrainOptions
from bspmpi.settings import flag, layered, stated
from bspmpi.storage.checkpoint import Header
from bspmpi.storage.run_folder import RunFolder
from bspmpi.training.alike import check_launch
from bspmpi.trees import first_difference

_FOR_ONE_LAUNCH = ("time_limit", "profile")
_FIXED_FOR_A_RUN = (
    *("batch_size", "lr", "warmup_steps", "seed", "sync_every"),
    *("image_size", "classes", "augment", "crop", "flip", "images", "labels", "layout"),
    *("set", "init", "optimizer", "weight_decay", "schedule", "clip", "label_smoothing"),
    *("precision", "sync_bn"),
)


def settle_options(
    cluster: Cluster, config: str | Path | None, given: Mapping[str, Any]
) -> tuple[TrainOptions, Header | None]:
    """The options given, over the config file's, over those of the checkpoint to resume from."""
    check_launch(cluster, config, TrainOptions.checked(given))
    values, header = stated(TrainOptions, cluster, config, given), None
    if "out" in values:
        values["out"] = cluster.broadcast(values["out"])
    if values.get("resume"):
        if "out" not in values:
            raise UsageError("--resume needs --out, the folder of the run to go on with.")
        header = cluster.from_first(lambda: RunFolder(values["out"]).to_resume_from(cluster.say))
    elif "out" in values:
        cluster.from_first(RunFolder(values["out"]).refuse_if_used)
    saved = header.options if header else {}
    if values.get("resume") and not header and "model" not in values:  # It died before any save.
        saved = TrainOptions.checked(cluster.from_first(RunFolder(values["out"]).config))
    saved = {name: value for name, value in saved.items() if name not in _FOR_ONE_LAUNCH}
    return TrainOptions.of(layered(saved, values)), header


def check_same_run(saved: Header, now: Header, stated: TrainOptions, steps: int) -> None:
    if difference := first_difference(now.identity, saved.identity):
        raise UsageError(f"this is not the run that was saved: {difference}. Use another --out.")
    names = [TrainOptions(model=x.options.get("model")) for x in (saved, now)]
    if all(x.model for x in names) and names[0].model_name != names[1].model_name:
        raise UsageError(
            f"MODEL is {names[1].model}, but the run was started with {names[0].model}. To train "
            "another model from its weights, pass --init and another --out."
        )
    if saved.data.get("wire_bits", now.data["wire_bits"]) != now.data["wire_bits"]:
        raise UsageError(
            f"--exchange sends {now.data['wire_bits']} bits, but the run was started with "
            f"{saved.data['wire_bits']}. Change the suffix, or start a new run in another --out."
        )
    # Fewer ranks may need more pieces, to fit in memory.
    for name in (*_FIXED_FOR_A_RUN, *["accumulate"] * (saved.ranks == now.ranks)):
        before, after = (
            json.loads(json.dumps((TrainOptions().plain() | x.options).get(name)))
            for x in (saved, now)
        )
        # A default that the checkpoint does not record is no change.
        if before != after and getattr(stated, name) is not None:
            was = "without it" if before is None else f"with {before}"
            raise UsageError(
                f"{flag(name)} is {after}, but the run was started {was}. Leave it out, or start "
                "a new run in another --out."
            )
    # Validation data may change while no best checkpoint hangs on it.
    contents = [
        {
            k: x
            for k, x in side.data.get("content", {}).items()
            if "training" in k or saved.progress.get("best")
        }
        for side in (now, saved)
    ]
    if saved.data and (difference := first_difference(*contents)):
        raise UsageError(f"the data is not that of the run that was saved: {difference}.")
    if json.dumps(now.classifier) != json.dumps(saved.classifier):
        raise UsageError("the data's classes or sizes are not those of the run that was saved.")
    if steps < saved.step:
        raise UsageError(f"the run is at step {saved.step}, past the {steps} asked for.")

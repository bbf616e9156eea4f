"""Shows a data set as training will see it, through the real loader."""

import time
from contextlib import closing
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from bspmpi.errors import UsageError
from bspmpi.files import replacing
from bspmpi.loaders import roles
from bspmpi.loaders.dataset import Array, InMemory
from bspmpi.loaders.info import Reading
from bspmpi.loaders.loader import Loader, Stream
from bspmpi.loaders.plans import Plan, data_facts
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.sources import open_data
from bspmpi.loaders.worker import Batches
from bspmpi.options import DataOptions, InspectOptions
from bspmpi.text import counted, facts_text

_BATCH, _COLUMNS, _SHOWN = 64, 8, 32
_TIMED_SECONDS = 2.0
_CLASSES_LISTED = 20
_MAKER = {"Software": "bspmpi"}


def inspect(options: InspectOptions) -> None:
    with closing(Loader("inspect", options.loaders)) as loader:
        data = loader.call(open_data, options.path or options.data, options.val_data)
        for split, columns in data.splits.items():
            print(facts_text({split: "; ".join(map(str, columns.values()))}), flush=True)
        reading = Reading(data, options.only(DataOptions), loader.call)
        pictures = roles.is_for_classifier(data, options)
        plan = reading.images if pictures else reading.plain
        facts = {**data_facts(data, plan), "samples": plan.summary}
        if pictures:
            facts["pixels"] = ", ".join(
                f"{name} {' '.join(f'{x:.4g}' for x in values)}"
                for name, values in plan.normalisation.items()
            )
            facts |= _class_counts(reading, plan)
        print(facts_text(facts), flush=True)

        view = plan.views["train"]
        sampler = Sampler(view.count, min(_BATCH, view.count), 0, 0, 1, True, view.blocks())
        stream = loader.stream(Batches(view, sampler))
        stream.start(range(2**31))
        first = {name: np.array(array) for name, array in stream.peek().items()}
        rate = batches_a_second(stream, _TIMED_SECONDS) * sampler.batch_size
    processes = counted(options.loaders, "process", "processes")
    print(facts_text({"loader": f"{rate:,.0f} samples/s with {processes}"}))
    if pictures:
        _draw(first["image"][:_SHOWN], [plan.class_names[k] for k in first["label"]], options.png)
        print(f"wrote {options.png}")


def batches_a_second(stream: Stream, seconds: float) -> float:
    started, taken = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        stream.take()
        stream.release()
        taken += 1
    return taken / elapsed


def _class_counts(reading: Reading, plan: Plan) -> dict[str, str]:
    facts, names = {}, plan.class_names
    for split, column in reading.labels.columns.items():
        if not isinstance(column, InMemory):
            continue
        counts = np.bincount(column.values, minlength=len(names))
        text = ", ".join(
            f"{name}: {count:,}"
            for name, count in zip(names[:_CLASSES_LISTED], counts, strict=False)
        )
        if len(names) > _CLASSES_LISTED:
            text += f", ... (from {counts.min():,} to {counts.max():,} a class)"
        facts[f"in {split}"] = text
    return facts


def _draw(images: Array, titles: list[str], path: Path) -> None:
    if images.dtype != np.uint8:
        images = (images - images.min()) / (np.ptp(images) or 1)
    rows = -(-len(images) // _COLUMNS)
    with mpl.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(1.5 * _COLUMNS, 1.7 * rows), layout="constrained")
        for number, (image, title) in enumerate(zip(images, titles, strict=False)):
            axes = figure.add_subplot(rows, _COLUMNS, number + 1)
            axes.imshow(image[..., :3] if image.shape[2] >= 3 else image[..., 0], cmap="gray")
            axes.set_title(title[:20], fontsize=9)
            axes.set_axis_off()
        try:
            if path.exists() and not _is_ours(path):
                raise UsageError(f"{path} is there already. Pass --png with another name.")
            with replacing(path) as partial:
                figure.savefig(partial, format="png", metadata=_MAKER)
        except OSError as error:
            raise UsageError(
                f"cannot write {path}: {error.strerror or error}. Pass --png."
            ) from None


def _is_ours(path: Path) -> bool:
    with Image.open(path) as image:
        return _MAKER.items() <= image.info.items()

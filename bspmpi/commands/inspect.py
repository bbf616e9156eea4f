"""`data inspect`: shows a data set as training will see it, through the real loader."""

import functools
import time
from contextlib import closing
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from bspmpi.errors import UsageError, printable
from bspmpi.files import check_output, replacing
from bspmpi.loaders.data import Data
from bspmpi.loaders.dataset import Array
from bspmpi.loaders.guessing import holds_images
from bspmpi.loaders.labels import ClassIndices, NotClassLabels
from bspmpi.loaders.loader import Loader, Stream
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.sources import open_dataset
from bspmpi.loaders.spec import Needs
from bspmpi.options import InspectOptions
from bspmpi.text import counted, facts_text, listed

_BATCH, _COLUMNS, _SHOWN = 64, 8, 32
_TIMED_SECONDS = 2.0
_PICTURE = "a picture of samples"


def inspect(options: InspectOptions) -> None:
    with closing(Loader("inspect", options.loaders or 1)) as loader:
        path = options.path or options.data
        opening = functools.partial(loader.call, open_dataset, path, options.val_data)
        data = Data(opening, options, loader.call)
        print(
            facts_text({name: str(split) for name, split in data.dataset.splits.items()}),
            flush=True,
        )
        pictures = holds_images(data.dataset.splits["train"], options)
        if pictures:
            check_output(options.png, _PICTURE)
        try:
            data.resolve(Needs(images=True, labels=True, inputs=()) if pictures else Needs())
        except NotClassLabels as fault:
            raise UsageError(
                f"{fault} To see arrays as they are, name them with --arrays."
            ) from None
        data.check_held_out()
        print(
            facts_text(data.facts() | {"samples": data.spec.summary()} | _contents(data)),
            flush=True,
        )

        view = data.views["train"]
        sampler = Sampler(view.count, min(_BATCH, view.count), 0, 0, 1, True, view.blocks())
        stream = loader.stream(view, sampler)
        stream.start(range(2**31))
        first = {name: np.array(array) for name, array in stream.peek().items()}
        rate = _batches_a_second(stream) * sampler.batch_size
    processes = counted(options.loaders or 1, "process", "processes")
    print(facts_text({"loader": f"{rate:,.0f} samples/s with {processes}"}))
    if pictures:
        titles = [printable(data.spec.class_names[k]) for k in first["label"]]
        _draw(first["image"][:_SHOWN], titles, options.png)
        print(f"wrote {options.png}")


def _batches_a_second(stream: Stream) -> float:
    started, taken = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < _TIMED_SECONDS:
        stream.take()
        stream.release()
        taken += 1
    return taken / elapsed


def _contents(data: Data) -> dict[str, str]:
    """The pixels' levels, and each class's count."""
    facts, names = {}, data.spec.class_names
    if levels := data.spec.normalisation:
        mean, std = (" ".join(f"{x:.4g}" for x in values) for values in (levels.mean, levels.std))
        facts["pixels"] = f"mean {mean}, std {std}"
    for split, view in data.views.items():
        labels = view.columns.get(view.label or "")
        if isinstance(labels, ClassIndices) and labels.counts.total() == labels.count:
            counts = [labels.counts[index] for index in range(len(names))]
            text = listed([f"{name}: {count:,}" for name, count in zip(names, counts, strict=True)])
            facts[f"in {split}"] = f"{text} (from {min(counts):,} to {max(counts):,} a class)"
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
        with replacing(path, _PICTURE) as partial:
            figure.savefig(partial, format="png", metadata={"Software": "bspmpi"})

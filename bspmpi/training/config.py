"""`RunConfig`: every option of a run, resolved once, and stored in config.toml and checkpoints."""

import dataclasses
import glob
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bspmpi import plugins
from bspmpi.errors import UsageError, printable
from bspmpi.loaders.sampler import Blocks, Sampler
from bspmpi.loaders.spec import DataSpec
from bspmpi.model import Model, model_settings
from bspmpi.options import LAUNCH, TrainOptions
from bspmpi.text import counted
from bspmpi.training import optimizers

if TYPE_CHECKING:
    from bspmpi.exchanger.strategy import Strategy

OPTIONS = TrainOptions.declared()


@dataclass(frozen=True)
class RunConfig(TrainOptions):
    """An option is None only where it does not apply. Those not in `given` were inferred."""

    batch_size: int = 0
    ranks: int = 1
    train_samples: int = 0
    strategy: str = ""  # what `exchange` resolved to, such as cdd,shm32
    folder: str = ""  # where the run was when this was written
    code: dict[str, str] = field(default_factory=dict)  # for each option that names some, a digest
    changes: tuple[dict[str, Any], ...] = ()  # that resumes have made to the recipe or the code
    first_version: int = 2  # the format that the run began in, whose optimizers it keeps

    @property
    def steps_an_epoch(self) -> int:
        return self.train_samples // self.batch_size

    @property
    def total_steps(self) -> int:
        return self.steps or (self.epochs or 0) * self.steps_an_epoch

    @property
    def micro_batch_size(self) -> int:
        """What one rank computes on at a time."""
        return self.sampler().local_size // self.accumulate

    def sampler(self, rank: int = 0, blocks: Blocks | None = None) -> Sampler:
        samples, batch_size = self.train_samples, self.batch_size
        return Sampler(
            samples, batch_size, self.seed, rank, self.ranks, True, blocks, self.accumulate
        )

    def as_given(self) -> TrainOptions:
        return TrainOptions.of(self.stated())

    def to_table(self) -> dict[str, Any]:
        """As TOML and JSON can hold it. The options come first, so that `--config` takes it."""
        table: dict[str, Any] = {}
        for name, facts in OPTIONS.items():
            value = getattr(self, name)
            if facts.lifetime is not LAUNCH and isinstance(value, Path | str | int | float):
                table[name] = str(value) if isinstance(value, Path) else value
            elif isinstance(value, tuple | dict) and value:
                table[name] = value
        inferred = {
            name: value
            for name, value in table.items()
            if name not in self.given and getattr(TrainOptions, name) is None
        }
        table["exchange"] = inferred["exchange"] = self.strategy
        run = {"folder": self.folder, "ranks": self.ranks, "train_samples": self.train_samples}
        run |= {"exchange": self.exchange, "code": self.code, "changes": self.changes}
        run["first_version"] = self.first_version
        return table | {"run": run | {"inferred": inferred}}

    @classmethod
    def from_table(cls, table: Mapping[str, Any], folder: Path | None) -> "RunConfig":
        """`folder` is where the run is now."""
        run, stated = table["run"], TrainOptions.checked(stated_in(table, folder))
        return cls(
            frozenset(stated),
            **(TrainOptions.checked(run["inferred"]) | stated),
            ranks=run["ranks"],
            train_samples=run["train_samples"],
            strategy=table["exchange"],
            folder=run["folder"],
            code=run["code"],
            changes=tuple(run["changes"]),
            first_version=run.get("first_version", cls.first_version),
        )


def stated_in(table: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """The options that a config file gives. In a run's own, an inferred value counts if edited."""
    run = table.get("run", {})
    if not isinstance(run, dict) or not isinstance(inferred := run.get("inferred", {}), dict):
        raise UsageError("`run` in a config file is what a run says of itself. Take it out.")
    stated = {k: x for k, x in table.items() if k != "run" and inferred.get(k) != x}
    if "exchange" in run:
        stated.setdefault("exchange", run["exchange"])
    if folder and run.get("folder"):
        return _with_paths(stated, lambda path: _moved(path, run["folder"], folder))
    return stated


def resolve(
    options: TrainOptions,
    model: Model,
    data: DataSpec,
    ranks: int,
    strategy: "Strategy | None" = None,
    earlier: RunConfig | None = None,
) -> RunConfig:
    """What was given comes first, then what `earlier` inferred, then the model's and the data's.

    `earlier` is the run that this one resumes, or that it repeats with `--config`.
    """
    samples, recipe, values = data.splits["train"].samples, model.recipe, options.stated()
    if earlier and (options.resume or _repeats_recipe(options, earlier, ranks)):
        kept = {name: getattr(earlier, name) for name in OPTIONS.keys() - earlier.given}
        if options.steps:
            kept.pop("epochs", None)
        values = {name: value for name, value in kept.items() if value is not None} | values
        values["first_version"] = earlier.first_version

    batch_size = values.get("batch_size", 0)
    if not (options.resume and earlier and batch_size >= ranks):  # A run keeps it, padded.
        batch_size = _fitting_batch(
            batch_size, recipe.batch_size, samples, ranks, options.accumulate
        )
    if not options.steps:
        values.setdefault("epochs", recipe.demo_epochs if data.demo else recipe.epochs)
    steps = options.steps or values["epochs"] * (samples // batch_size)
    if steps >= 2**31:
        raise UsageError(f"the run would take {steps:,} steps, and the most is {2**31 - 1:,}.")
    warmup_steps = min(round(recipe.warmup_epochs * (samples // batch_size)), steps // 5)

    values |= optimizers.resolve_options(model, options, values, batch_size, warmup_steps)
    values = _options_of(data) | values
    values |= {"batch_size": batch_size, "set": model_settings(options.model, options.set)}
    if strategy and strategy.sync_every:
        values["sync_every"] = strategy.sync_every
    return RunConfig(
        options.given,
        **_with_paths(values, _absolute),
        ranks=ranks,
        train_samples=samples,
        strategy=str(strategy or ""),
        code=code_digests(values),
    )


def code_references(values: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each option that names the user's code, its `file.py:name` or `module:name`."""
    found = {}
    for name, value in values.items():
        if name in OPTIONS and OPTIONS[name].code and isinstance(value, str | Path):
            is_code = plugins.names_a_file if isinstance(value, Path) else plugins.names_code
            if references := list(filter(is_code, _items(name, value))):
                found[name] = references
    return found


def code_digests(values: Mapping[str, Any]) -> dict[str, str]:
    references = code_references(values).items()
    return {name: "".join(map(plugins.digest, items)) for name, items in references}


def _repeats_recipe(options: TrainOptions, earlier: RunConfig, ranks: int) -> bool:
    """Otherwise the inferred values are worked out again, so that they follow the change."""
    before = earlier.as_given()
    recipe = [name for name, facts in OPTIONS.items() if facts.group == "recipe"]
    divides = earlier.batch_size % (ranks * options.accumulate) == 0
    return divides and all(getattr(options, name) == getattr(before, name) for name in recipe)


def _options_of(data: DataSpec) -> dict[str, Any]:
    found: dict[str, Any] = {"classes": data.labels.classes} if data.labels else {}
    if crop := data.crop:
        found |= {"augment": crop.random, "flip": crop.random and crop.flip}
        if data.needs.images and crop.random:
            found["crop"] = crop.kind
        if data.needs.images and crop.size[0] == crop.size[1]:
            found["image_size"] = crop.size[0]
    return found


def _fitting_batch(given: int, default: int, samples: int, ranks: int, accumulate: int) -> int:
    unit, among = ranks * accumulate, counted(ranks, "rank")
    if accumulate > 1:
        among += f", in {accumulate} micro-batches each (--accumulate)"
    if samples < unit:
        raise UsageError(f"{counted(samples, 'training sample')} cannot feed {among}.")
    largest = samples - samples % unit
    if not given:
        return min(max(round(default / unit), 1) * unit, largest)
    if given > samples:
        raise UsageError(
            f"--batch-size {given} is more than the {samples} training samples. "
            f"Pass --batch-size {largest} or less."
        )
    if rest := given % unit:
        nearest = [n for n in (given - rest, given - rest + unit) if 0 < n <= samples]
        raise UsageError(
            f"--batch-size {given} is the global batch, and does not divide among {among}. "
            f"Pass {' or '.join(map(str, nearest))}."
        )
    return given


def _items(name: str, value: str | Path) -> list[str]:
    return plugins.split_list(str(value)) if name == "exchange" else [str(value)]


def _with_paths(values: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Applies `change` to the path of each file that the options name."""
    changed = dict(values)
    for name, value in values.items():
        if name not in OPTIONS or not OPTIONS[name].files or not isinstance(value, str | Path):
            continue
        items = []
        for item in _items(name, value):
            if plugins.names_a_file(item):
                path, function = plugins.split(item)
                item = f"{change(path)}:{function}" if function else change(path)
            elif (
                isinstance(value, Path)
                or item.startswith(("/", "~"))
                or (name == "init" and Path(item).exists())
            ):
                item = change(item)
            items.append(item)
        changed[name] = Path(items[0]) if isinstance(value, Path) else ",".join(items)
    return changed


def _absolute(path: str) -> str:
    absolute = str(Path(path).expanduser().absolute())
    if absolute != absolute.encode(errors="replace").decode():
        raise UsageError(f"{printable(absolute)} is not UTF-8, which config.toml needs. Rename it.")
    return absolute


def _moved(path: str, old_folder: str, new_folder: Path) -> str:
    """A file that was copied or moved along with the run is taken in place of the original."""
    if not path.startswith("/"):
        return path
    beside = os.path.normpath(new_folder.absolute() / os.path.relpath(path, old_folder))
    moved = os.path.normpath(new_folder.absolute()) != os.path.normpath(old_folder)
    is_there = Path(beside).exists() or glob.glob(beside, recursive=True)  # noqa: PTH207
    return beside if moved and is_there else path


def in_folder(config: RunConfig, folder: Path) -> RunConfig:
    return dataclasses.replace(config, out=folder, folder=_absolute(str(folder)))

"""Which options hold, from the command line, a config file and a saved run; and whether it is safe.

A resume is refused if it would make another run of the saved one, or run code by surprise.
"""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.loaders.spec import DataSpec
from bspmpi.options import CHANGEABLE, FIXED, TrainOptions, flag, layered
from bspmpi.storage.checkpoint import Header
from bspmpi.storage.run_folder import RunFolder, read_config
from bspmpi.text import listed
from bspmpi.training.config import OPTIONS, RunConfig, code_digests, code_references

Say = Callable[[str], None]

_NEW_RUN = "start a new run in another --out"


def saved_options(
    config_file: Path | None, given: Mapping[str, Any], say: Say
) -> tuple[dict[str, Any], Header | None]:
    """The options that lie under those given, and the run that this one resumes or repeats.

    The command line wins over `--config`, which wins over the config.toml of the run to resume.
    """
    values, home = read_config(TrainOptions, config_file) if config_file else ({}, None)
    named = layered(values, given)
    out = named.get("out")
    if not named.get("resume"):
        if out:
            RunFolder(out).refuse_if_used()
        plugins.remember(code_digests(named).values())
        return values, _repeated_run(home, named, say) if home else None

    if not (out := out or home):
        raise UsageError("--resume needs --out, the folder of the run to go on with.")
    folder = RunFolder(out)
    header = folder.to_resume_from(say)
    saved = {}
    if header or "model" not in named:  # It may have died before its first checkpoint.
        saved = folder.stated_options() or (header.config.stated() if header else {})
    values = layered(saved, values) | {"out": out}
    code = header.config.code if header else {}
    check_code(code, layered(values, given), named, bool(named.get("trust_code")), say)
    return values, header


def check_code(
    saved: Mapping[str, str],
    values: Mapping[str, Any],
    named: Collection[str],
    trust: bool,
    say: Say,
) -> None:
    """Code that only a run's folder names runs only if it is unchanged, and this user has run it.

    `saved` has the digests in the checkpoint, and `named` the options that the user gave.
    """
    unknown, digests = [], {}
    for name, references in code_references(values).items():
        try:
            digest = digests[name] = code_digests({name: values[name]})[name]
        except UsageError as missing:
            if name in named:
                raise
            raise UsageError(
                f"{missing} The run names it; if it has moved, pass {_how_to_name(name)}."
            ) from None
        files = [str(file) for x in references for file in plugins.code_files(x)] or references
        changed = saved.get(name, digest) != digest
        if changed and (trust or name in named):
            say(f"note: the code in {listed(files)} has changed since the checkpoint was written.")
        elif changed:
            raise UsageError(
                f"the code in {listed(files)} has changed since the checkpoint was written. To use "
                f"it as it is now, pass --trust-code. For the old code, pass {_how_to_name(name)}."
            )
        elif not (trust or name in named or plugins.has_run(digest)):
            unknown += files
    if unknown:
        raise UsageError(
            "the run names code that you have not run before: "
            f"{', '.join(dict.fromkeys(unknown))}. Read it, and then pass --trust-code."
        )
    plugins.remember(digests.values())


def check_same_data(saved: Header, now: DataSpec) -> None:
    """Validation data may change while no best checkpoint was picked by it."""
    before = saved.data
    cure = f"Give the run's own data, or {_NEW_RUN}."
    if difference := before.splits["train"].difference(now.splits["train"], "training"):
        raise UsageError(f"the data is not that of the run that was saved: {difference}. {cure}")
    if saved.progress.get("best") and not has_same_validation(before, now):
        raise UsageError(
            f"the validation data is not that which picked the best checkpoint. {cure}"
        )
    if now.shapes != before.shapes:
        raise UsageError(f"a sample has the shapes {now.shapes}, not {before.shapes}. {cure}")


def has_same_validation(before: DataSpec, now: DataSpec) -> bool:
    if not (before.validation and now.validation):
        return False
    return not before.splits[before.validation].difference(now.splits[now.validation])


def resumed(saved: RunConfig, step: int, config: RunConfig) -> RunConfig:
    """`config` with a record of what it changes in the recipe. It refuses to be another run."""
    _check_same_exchange(saved, config)
    both_named = isinstance(saved.model, str) and isinstance(config.model, str)
    if both_named and saved.model_name != config.model_name:
        raise UsageError(
            f"MODEL is {config.model}, but the run was started with {saved.model}. To train "
            "another model from its weights, pass --init and another --out."
        )
    changes = list(saved.changes)
    for name in sorted((saved.given | config.given) - {"model"}):
        facts = OPTIONS[name]
        before, after = (_comparable(name, getattr(side, name)) for side in (saved, config))
        # Fewer ranks may need more micro-batches, to fit in memory.
        if before == after or (name == "accumulate" and saved.ranks != config.ranks):
            continue
        if facts.lifetime is FIXED:
            was = "without it" if before in (None, [], {}) else f"with {before}"
            raise UsageError(
                f"{flag(name)} is {'not set' if after is None else after}, but the run was started "
                f"{was}. Undo that, on the command line or in config.toml, or {_NEW_RUN}."
            )
        if facts.lifetime is CHANGEABLE and facts.group == "recipe":
            change = {"step": step, "option": name, "before": before, "after": after}
            changes.append({key: value for key, value in change.items() if value is not None})
    for name, digest in config.code.items():
        if saved.code.get(name, digest) != digest:
            before, after = (f"code {text[:12]}" for text in (saved.code[name], digest))
            changes.append({"step": step, "option": name, "before": before, "after": after})
    if config.total_steps < step:
        raise UsageError(f"the run is at step {step}, past the {config.total_steps} asked for.")
    return dataclasses.replace(config, changes=tuple(changes))


def _check_same_exchange(saved: RunConfig, config: RunConfig) -> None:
    """The transport may change, but not the rule, its settings or the wire format."""

    def rule_of(side: RunConfig) -> str:
        name, *settings, _ = plugins.split_list(side.strategy)
        period = [f"every={side.sync_every}"] if side.sync_every else []
        return ",".join([Path(name).name, *period, *settings])

    before, after = saved.strategy, config.strategy
    if rule_of(saved) != rule_of(config):
        raise UsageError(
            f"this is not the run that was saved: the rule is {rule_of(config)}, not "
            f"{rule_of(saved)}. Use another --out."
        )
    if before[-2:] != after[-2:]:
        raise UsageError(
            f"--exchange sends {after[-2:]} bits, but the run was started with {before[-2:]}. "
            f"Change the suffix, or {_NEW_RUN}."
        )


def _repeated_run(folder: Path, values: Mapping[str, Any], say: Say) -> Header | None:
    """The run whose config.toml this is, unless its model or its data options have been changed."""
    header = RunFolder(folder).newest_header()
    if not header:
        return None
    now, before = TrainOptions.of(values), header.config.as_given()
    names = [name for name, facts in OPTIONS.items() if facts.group == "data" and name != "loaders"]
    if any(
        getattr(now, name) != getattr(before, name) for name in (*names, "model", "set", "init")
    ):
        return None
    if header.config.code.items() <= code_digests(values).items():
        return header
    say(f"note: the code that this run names has changed since the run in {folder} used it.")
    return None


def _comparable(name: str, value: Any) -> Any:
    """Files may move, and a checkpoint holds a tuple as a list."""
    if OPTIONS[name].files and value:
        return Path(value).name
    return json.loads(json.dumps(value, default=str))


def _how_to_name(name: str) -> str:
    return "the file as MODEL or --model" if name == "model" else f"the file with {flag(name)}"

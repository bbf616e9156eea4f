"""What must be the same on every rank of a job: software, options, code and data."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from bspmpi import plugins
from bspmpi.cluster.ranks import Cluster, require_same, versions
from bspmpi.loaders.plans import Plan
from bspmpi.options import JobOptions
from bspmpi.settings import flag

# Only rank 0 writes, and hosts may keep their copies of a file in different places.
_A_RANKS_OWN = ("out", "json", "chart", "init", "loaders", "stall_timeout")
_A_NODES_OWN = ("data", "val_data")


def check_launch(cluster: Cluster, config: Any, given: Mapping[str, Any]) -> None:
    """Before anything else: ranks with other options would not make the same calls."""
    if cluster.size == 1:
        return
    wide = {"JAX_ENABLE_X64": jax.config.values["jax_enable_x64"]}
    require_same(cluster, versions() | wide, "Give every host the same environment.")
    facts = {"--config": "given"} if config else {}
    for name, value in given.items():
        facts[flag(name) if name != "model" else "MODEL"] = (
            "given" if name in (*_A_RANKS_OWN, *_A_NODES_OWN) else _text(value)
        )
    for name in ("loaders", "stall_timeout"):
        facts.pop(flag(name), None)
    require_same(cluster, facts, "Start them all with the same options.")
    paths = {flag(name): given[name].absolute() for name in _A_NODES_OWN if name in given}
    require_same(cluster, paths, "Start them all with the same data.", cluster.node)


def check_files(cluster: Cluster, options: JobOptions, plan: Plan, content: dict[str, str]) -> None:
    facts = {"the classes' checksum": f"{zlib.crc32(repr(plan.class_names).encode()):08x}"}
    facts |= {f"the number of {split} samples": str(x.count) for split, x in plan.views.items()}
    facts |= {"a sample": plan.summary, **content}
    for what, reference in (("model", options.model), ("transform", options.transform)):
        if isinstance(reference, str) and plugins.names_a_file(reference):
            code = Path(plugins.split(reference)[0]).expanduser().read_bytes()
            facts[f"the checksum of the {what}'s file"] = f"{zlib.crc32(code):08x}"
    require_same(cluster, facts, "Give every host the same files.")


def _text(value: Any) -> str:
    if isinstance(value, str):
        return Path(value).name if plugins.names_a_file(value) else value
    if isinstance(value, dict):
        return " ".join(f"{name}={_text(item)}" for name, item in sorted(value.items()))
    return str(value) if isinstance(value, int | float | tuple | list) else "a Python object"

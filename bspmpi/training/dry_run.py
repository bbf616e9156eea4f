"""What `--dry-run` says of the programs that it compiled."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.stages import Compiled

from bspmpi.cluster.ranks import Cluster
from bspmpi.compiler.schedule import Product, Schedule, read_schedule
from bspmpi.errors import UsageError
from bspmpi.exchanger.transports.base import Transport
from bspmpi.exchanger.transports.xla import AbsentNccl, Xla
from bspmpi.text import aligned, counted, facts_text, size
from bspmpi.training.config import RunConfig
from bspmpi.training.logs import device_facts

_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_USUAL_FRACTION, _LARGEST_FRACTION = 0.75, 0.92  # of a GPU's memory. CUDA and NCCL need the rest.
_MOST_ROWS = 24
_ESTIMATE = (
    "This is an estimate. It leaves out the memory of CUDA, NCCL and cuDNN's workspaces, gaps "
    "between arrays, and the model's init. Nothing was autotuned or run, so a real card's kernels "
    "and schedule may differ. Nor were the hosts, their drivers or their network checked."
)


def start_without_gpus(cluster: Cluster) -> None:
    if cluster.size > 1:
        raise UsageError("--dry-run with a target takes one process. Start it without mpirun.")
    # The plug-in then looks for no driver. A later `fit` must not take this for the user's choice.
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    jax.config.update("jax_platforms", platforms)


def place_facts(transport: Transport, config: RunConfig) -> dict[str, str]:
    if not isinstance(transport, AbsentNccl):
        return device_facts(transport.cluster, config)
    card, nodes, _ = transport.allocation
    return {"ranks": f"{transport.ranks} on {counted(nodes, 'node')}; an NVIDIA {card.title} each"}


def report(
    config: RunConfig,
    transport: Transport,
    programs: Mapping[str, Sequence[Compiled]],
    validation: Sequence[Compiled],
) -> str:
    """`programs` are the trainer's."""
    parts = []
    if isinstance(transport, Xla) and transport.platform == "gpu":
        compiled = {name: only for name, (only,) in programs.items()}
        schedules = {name: read_schedule(x.as_text() or "") for name, x in compiled.items()}
        facts = _memory(config, transport, compiled, validation)
        facts["products"] = _precision(schedules["step"].products)
        parts += [facts_text(facts), *filter(None, map(_collectives, schedules.items()))]
    if isinstance(transport, AbsentNccl):
        parts.append(_ESTIMATE)
    return "\n" + "\n\n".join([*parts, "dry run: the step compiles, and no run was written."])


def _memory(
    config: RunConfig,
    transport: Transport,
    programs: Mapping[str, Compiled],
    validation: Sequence[Compiled],
) -> dict[str, str]:
    step: Any = programs["step"].memory_analysis()
    state, batch = step.alias_size_in_bytes, step.argument_size_in_bytes - step.alias_size_in_bytes
    batches = (1 + 2 * transport.lag) * batch
    uses: Any = [program.memory_analysis() for program in (*programs.values(), *validation)]
    scratch = max(
        x.temp_size_in_bytes + x.output_size_in_bytes - x.alias_size_in_bytes for x in uses
    )
    needed = state + batches + scratch

    given = [float(os.environ[name]) for name in _FRACTION_VARIABLES if name in os.environ]
    cures = ["a smaller --batch-size", "more GPUs"]
    if isinstance(transport, AbsentNccl):
        whole = transport.allocation.card.memory_mib << 20
        limit = next(iter(given), _USUAL_FRACTION) * whole
        pool = f"the {size(limit)} that JAX takes of the card's {size(whole)}"
    else:
        whole, limit = 0, (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        pool = f"the {size(limit)} that JAX may take"
    verdict = f"yes, it fits in {pool}"
    if not limit:
        verdict = "unknown, since JAX's allocator states no limit"
    elif limit < needed < _LARGEST_FRACTION * whole:
        setting = f"{_FRACTION_VARIABLES[1]}={_LARGEST_FRACTION}"
        verdict = f"narrowly: it needs more than {pool}. To be sure, set {setting}"
    elif needed > limit:
        if (room := limit - state - batches) <= state:  # The gradients would not fit either.
            cures = ["a smaller model", "a card with more memory"]
        elif count := _accumulation(config, math.ceil((scratch - state) / (room - state))):
            cures.insert(0, f"--accumulate {count}")
        verdict = f"no, it does not fit in {pool}. Try {', '.join(cures[:-1])} or {cures[-1]}"
    return {
        "memory": f"{size(needed)} a GPU: {size(state)} of weights and other state, "
        f"{size(batches)} of batches, {size(scratch)} of activations and gradients",
        "fits": verdict,
    }


def _accumulation(config: RunConfig, factor: int) -> int | None:
    """The fewest micro-batches that are at least so many times smaller than now."""
    own = config.micro_batch_size * config.accumulate
    return next((n for n in range(factor * config.accumulate, own + 1) if own % n == 0), None)


def _precision(products: Sequence[Product]) -> str:
    def type_of(product: Product) -> str:
        if product.operands == "f32":
            return "float32" if product.is_exact else "float32 (as TF32)"
        return product.operands

    kinds = Counter(
        ("convolution" if x.is_convolution else "matrix product", type_of(x)) for x in products
    )
    return ", ".join(f"{counted(n, noun)} in {kind}" for (noun, kind), n in kinds.most_common())


def _collectives(named: tuple[str, Schedule]) -> str:
    name, schedule = named
    collectives, products = schedule.collectives, len(schedule.products)
    if not collectives:
        return ""
    least = sorted(x.nbytes for x in collectives)[-_MOST_ROWS:][0]
    shown = [x for x in collectives if x.nbytes >= least][:_MOST_ROWS]
    rows = [[f"collectives of the {name}", "size", "starts after product", "runs beside"]]
    rows += [
        [x.kind, size(x.nbytes), f"{x.start} of {products}", str(x.end - x.start)] for x in shown
    ]
    lines = [aligned(rows if products else [row[:2] for row in rows])]
    if more := len(collectives) - len(shown):
        lines.append(f"and {more:,} more, of at most {size(least)} each")
    if products:
        lines.append(
            f"{schedule.early_share():.0%} of the bytes start before the last tenth of the "
            "products. The backward pass has about the last two thirds of them."
        )
    return "\n".join(lines)

"""What a job says about itself before it starts."""

from typing import Any

import jax

from bspmpi.cluster.devices import claim_devices
from bspmpi.loaders.plans import data_facts
from bspmpi.text import counted, facts_text, size
from bspmpi.training.job import Job


def job_facts(job: Job, params: Any) -> dict[str, str]:
    cluster, leaves = job.cluster, jax.tree.leaves(params)
    pieces, local = job.options.accumulate, job.sampler.local_size
    own = f"{pieces} x {local // pieces}" if pieces > 1 else local
    padded = ", some of them padding" * (local * cluster.size != job.batch_size)
    advice = claim_devices(cluster).core_advice
    settings = "".join(f" {name}={value}" for name, value in job.builder.settings.items())
    return {
        "ranks": f"{cluster.size} on {counted(len(cluster.node_sizes), 'node')}; "
        f"{claim_devices(cluster)}",
        **({"cores": advice} if advice else {}),
        "model": f"{job.name}{settings}: {counted(sum(leaf.size for leaf in leaves), 'weight')} in "
        f"{counted(len(leaves), 'tensor')}, {size(sum(leaf.nbytes for leaf in leaves))}",
        **data_facts(job.data, job.plan),
        "batch": f"{job.batch_size} ({own} a rank{padded}); {job.plan.summary}",
    }


def show(job: Job, facts: dict[str, str]) -> None:
    job.cluster.say(facts_text(facts))

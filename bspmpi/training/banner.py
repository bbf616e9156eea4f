"""What a job says about itself before it starts."""

from typing import Any

import jax

from bspmpi.cluster.devices import claim_devices
from bspmpi.training.job import Job
from bspmpi.units import counted, size


def job_facts(job: Job, params: Any) -> dict[str, str]:
    cluster, leaves, info = job.cluster, jax.tree.leaves(params), job.info
    held_out = f"{info.val_samples:,} validation samples" if info.val_samples else "no validation"
    if job.crop:
        augmented = ["crops"] * job.crop.random + ["flips"] * job.crop.flip
        sample = "{}x{} px, ".format(*job.crop.size) + counted(info.classes, "class", "classes")
        sample += f", random {' and '.join(augmented)}" if augmented else ""
    else:
        sample = ", ".join(f"{name} {list(shape)}" for name, shape in info.shapes.items())
    return {
        "ranks": f"{cluster.size} on {counted(len(cluster.node_sizes), 'node')}; "
        f"{claim_devices(cluster)}",
        "model": f"{job.name}: {counted(sum(leaf.size for leaf in leaves), 'weight')} in "
        f"{counted(len(leaves), 'tensor')}, {size(sum(leaf.nbytes for leaf in leaves))}",
        "data": f"{job.data.name}: {info.train_samples:,} training samples, {held_out}",
        "batch": f"{job.batch_size} ({job.sampler.local_size} a rank); {sample}",
    }


def show(job: Job, facts: dict[str, str]) -> None:
    job.cluster.say("\n".join(f"{name:9} {text}" for name, text in facts.items()))

"""The other peer: the same image classifiers in plain JAX, under `jax.distributed`."""

import os
import socket

import jax
import numpy as np
import optax
import peers
from launches import MODELS
from mpi4py import MPI
from peers import RANK, RANKS

import bspmpi
from bspmpi.model import build_model


def join():
    os.environ["PJRT_NPROC"] = str(peers.THREADS)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = MPI.COMM_WORLD.bcast(f"127.0.0.1:{server.getsockname()[1]}")
    MPI.COMM_WORLD.barrier()
    jax.distributed.initialize(
        address,
        RANKS,
        RANK,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    return jax.sharding.Mesh(np.array(jax.devices()), ("ranks",))


def main():
    args = peers.parser(__doc__).parse_args()
    mesh = join()
    shape, local = (args.image_size, args.image_size, 3), args.batch_size // RANKS
    facts = {"classes": args.classes, "image_shape": shape}
    model = build_model(*MODELS.get(args.model, (args.model, {})), bspmpi.DataInfo(facts.get))
    adam = model.recipe.optimizer == "adamw"
    optimizer = optax.adamw(1e-3) if adam else optax.sgd(1e-3, 0.9, nesterov=True)

    def step(carried, images, labels):
        params, state, moments, key = carried
        key, own = jax.random.split(key)

        def mean_loss(params):
            batch = {"image": (images.astype("float32") - 127) / 74, "label": labels}
            losses, (new_state, _) = model.loss(params, state, batch, own, True)
            return losses.mean(), new_state

        grads, state = jax.lax.pmean(jax.grad(mean_loss, has_aux=True)(params), "ranks")
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), state, moments, key

    whole, split = jax.P(), jax.P("ranks")
    step = jax.shard_map(
        step, mesh=mesh, in_specs=(whole, split, split), out_specs=whole, check_vma=False
    )
    step = jax.jit(step, donate_argnums=0)

    def placed(tree, spec):
        return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, spec), tree)

    key = jax.random.PRNGKey(0)
    params, state = model.init(key, {"image": np.zeros((1, *shape), "f4"), "label": None})
    carried = placed(jax.device_get((params, state, optimizer.init(params), key)), whole)
    data = peers.Samples(args.data, args.image_size)
    for rows in peers.logged(np.arange(RANK, len(data), RANKS).reshape(-1, local), args):
        batch = [np.stack(part) for part in zip(*map(data.__getitem__, rows), strict=True)]
        carried = jax.block_until_ready(step(carried, *placed(batch, split)))


if __name__ == "__main__":
    main()

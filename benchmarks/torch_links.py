"""The peer over a slow link: DDP with one of its hooks, trained by the zoo's recipe.

It writes metrics.jsonl as bspmpi does. Its data stays in memory, and it saves no checkpoints.
"""

import json
import math
import time

import h5py
import peers
import torch
import torch.distributed as dist
import torch_nets
from peers import RANK, RANKS
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch_ddp import LAYOUTS, join

# The batch, the learning rate, the epochs, those of the warm-up, and the shift of a crop.
RECIPES = {"resnet50": (64, 0.05, 7, 5, 1), "lenet": (128, 1.5e-3, 5, 0.5, 0)}


def wrapped(network, hook, period):
    """The model to call, and what to do after each update."""
    if hook == "local":  # Post-local SGD from the first step, which sends the least.
        for parameter in network.parameters():
            dist.broadcast(parameter.data, 0)
        averager = PeriodicModelAverager(period, warmup_steps=period - 1)
        return network, lambda: averager.average_parameters(network.parameters())
    # With several buckets, the PowerSGD hook aborts on gloo.
    buckets = {"bucket_cap_mb": 1000} if hook == "powersgd" else {}
    model = nn.parallel.DistributedDataParallel(
        network, gradient_as_bucket_view=True, forward_sync_buffers=False, **buckets
    )
    if hook == "bf16":
        model.register_comm_hook(None, bf16_hook)
    if hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(
            None, 4, start_powerSGD_iter=2, orthogonalization_epsilon=1e-8
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model, lambda: None


def bf16_hook(state, bucket):
    """Under a name of its own, since DDP allows that one only with NCCL."""
    return default_hooks.bf16_compress_hook(state, bucket)


def main():
    parser = peers.parser(__doc__)
    parser.add_argument("--hook", choices=("plain", "bf16", "powersgd", "local"), required=True)
    parser.add_argument("--layout", choices=LAYOUTS, default="nchw")
    parser.add_argument("--period", type=int, default=8)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--eval-every", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stop-at", type=float, default=2)
    args = parser.parse_args()
    join(args.out / "rendezvous")
    torch.manual_seed(args.seed)
    batch, lr, epochs, warmup_epochs, shift = RECIPES[args.model]
    with h5py.File(args.data, "r", locking=False) as file:
        splits = [file["train"], file["val" if "val" in file else "test"]]
        (x, y), (val_x, val_y) = (
            [torch.from_numpy(split[name][:]) for name in ("images", "labels")] for split in splits
        )
    mean, std = x.float().mean(), x.float().std()

    def pixels(images):
        images = images.reshape(*images.shape[:3], -1).movedim(-1, 1)
        return images.to(torch.float32, memory_format=LAYOUTS[args.layout][0]).sub_(mean).div_(std)

    network = torch_nets.network(args.model, x.shape[1], 10)
    if pixels(x[:1]).shape[1] == 1:
        network[0] = nn.Conv2d(1, 32, 5, padding=2)
    network.to(memory_format=LAYOUTS[args.layout][0])
    model, after_update = wrapped(network, args.hook, args.period)
    optimizer = torch_nets.optimizer(args.model, list(network.parameters()))
    an_epoch = len(x) // batch
    steps = args.steps or (args.epochs or epochs) * an_epoch
    warmup, lines = min(round(warmup_epochs * an_epoch), steps // 5), []

    def accuracy():
        network.eval()
        with torch.no_grad():
            parts = zip(val_x[RANK::RANKS].split(256), val_y[RANK::RANKS].split(256), strict=True)
            right = sum((network(pixels(a)).argmax(1) == b).sum() for a, b in parts)
        network.train()
        dist.all_reduce(right)
        return right.item() / len(val_x)

    def log(split, step, **more):
        lines.append({"split": split, "step": step + 1, "seconds": time.perf_counter(), **more})

    for step in range(steps):
        epoch, place = divmod(step, an_epoch)
        if not place:
            seeded = torch.Generator().manual_seed(1000 * args.seed + epoch)
            order = torch.randperm(len(x), generator=seeded)
        rows = order[place * batch : (place + 1) * batch][RANK::RANKS]
        images = x[rows]
        if shift:
            padded, side = nn.functional.pad(images, (0, 0, *[shift] * 4)), images.shape[1]
            corners = torch.randint(2 * shift + 1, (len(rows), 2)).tolist()
            crops = zip(padded, corners, strict=True)
            images = torch.stack(
                [a[top : top + side, left : left + side] for a, (top, left) in crops]
            )
        cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = lr * ((step + 1) / warmup if step < warmup else cosine)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels(images)), y[rows].long()).backward()
        optimizer.step()
        after_update()
        log("train", step)
        if (step + 1) % (args.eval_every or an_epoch) == 0 or step + 1 == steps:
            log("val", step, accuracy=accuracy())
            if lines[-1]["accuracy"] >= args.stop_at:
                break
    if RANK == 0:
        (args.out / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""The peer: PyTorch DDP over gloo, or over NCCL on GPUs.

It is started by mpirun like bspmpi, and gets the same threads and the same allocator settings.
"""

import os

import peers
import torch
import torch.distributed as dist
import torch_nets
from peers import RANK, RANKS
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from bspmpi.cluster.memory import keep_freed_memory

LAYOUTS = {
    "nchw": (torch.contiguous_format, torch.contiguous_format),
    "nhwc": (torch.channels_last, torch.channels_last_3d),
}


def join(rendezvous, backend="gloo"):
    keep_freed_memory()
    torch.set_num_threads(peers.THREADS)
    if os.environ["MPI_LOCALNRANKS"] == str(RANKS):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, f"file://{rendezvous}", rank=RANK, world_size=RANKS)


def main():
    parser = peers.parser(__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, required=True)
    parser.add_argument("--precision", choices=("float32", "bf16"), default="float32")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--loaders", type=int, default=1)
    args = parser.parse_args()
    device = torch.device(f"cuda:{RANK}" if args.gpu else "cpu")
    layout = LAYOUTS[args.layout][args.model == "volumes"]
    if args.gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    join(args.out / "rendezvous", "nccl" if args.gpu else "gloo")

    data = peers.Samples(args.data, args.image_size)
    size = args.image_size or len(data[0][0])
    network = torch_nets.network(args.model, size, args.classes)
    model = nn.parallel.DistributedDataParallel(
        network.to(device, memory_format=layout), gradient_as_bucket_view=True
    )
    optimizer = torch_nets.optimizer(args.model, list(model.parameters()))
    model = torch.compile(model) if args.compile else model
    loader = DataLoader(
        data, args.batch_size // RANKS, sampler=DistributedSampler(data),
        num_workers=args.loaders, pin_memory=args.gpu,
    )  # fmt: skip

    last_step = None
    for batch in peers.logged(loader, args):
        x, labels = (part.to(device, non_blocking=True) for part in batch)
        if x.dtype == torch.uint8:
            x = x.movedim(-1, 1).to(torch.float32, memory_format=layout).sub_(127).div_(74)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=args.precision == "bf16"):
            logits = model(x)
            if args.model == "gpt":
                logits, labels = logits.flatten(0, 1), labels.flatten()
            loss = nn.functional.cross_entropy(logits, labels.long())
        loss.backward()
        optimizer.step()
        if args.gpu:  # One step ahead of the card, as bspmpi is, so that the log has its pace.
            if last_step:
                last_step.synchronize()
            last_step = torch.cuda.current_stream().record_event()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

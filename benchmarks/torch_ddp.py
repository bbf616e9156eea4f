"""The peer: ResNet-50 v1.5 under PyTorch DDP and gloo, writing metrics as bspmpi does.

It is started by mpirun like bspmpi, and gets the same threads and the same allocator settings.
"""

import argparse
import json
import os
import time
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from bspmpi.cluster.allocator import keep_freed_memory

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def conv_bn(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            conv_bn(inputs, width, 1),
            nn.ReLU(inplace=True),
            conv_bn(width, width, 3, stride),
            nn.ReLU(inplace=True),
            conv_bn(width, 4 * width, 1),
        )
        nn.init.zeros_(self.branch[-1][1].weight)
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else conv_bn(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet50(classes):
    layers, inputs = [conv_bn(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            layers.append(Bottleneck(inputs, 64 << stage, 2 if stage and not block else 1))
            inputs = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def crop_and_flip(image, size):
    top, left = np.random.randint(len(image) - size + 1, size=2)
    crop = image[top : top + size, left : left + size]
    return (crop[:, ::-1] if np.random.rand() < 0.5 else crop).copy()


class Crops(Dataset):
    """Random crops and flips, left as uint8, which is the faster way to feed PyTorch."""

    def __init__(self, path, size):
        self.size = size
        self.group = h5py.File(path, "r", locking=False)["train"]
        self.images, self.labels = self.group["images"], self.group["labels"][:]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return crop_and_flip(self.images[index], self.size), self.labels[index]


def join_gloo(rendezvous):
    rank, ranks = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
    keep_freed_memory()
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    if os.environ["MPI_LOCALNRANKS"] == str(ranks):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    return rank, ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--image-size", "--batch-size", "--steps", "--classes"):
        parser.add_argument(name, type=int, required=True)
    for name in ("--data", "--out"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--layout", choices=LAYOUTS, required=True)
    args = parser.parse_args()
    args.out.mkdir(exist_ok=True)
    rank, ranks = join_gloo(args.out / "rendezvous")

    layout = LAYOUTS[args.layout]
    model = nn.parallel.DistributedDataParallel(
        resnet50(args.classes).to(memory_format=layout), gradient_as_bucket_view=True
    )
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 1e-4},
        {"params": [p for p in model.parameters() if p.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.001, momentum=0.9, nesterov=True, fused=True)
    data = Crops(args.data, args.image_size)
    loader = DataLoader(
        data, args.batch_size // ranks, sampler=DistributedSampler(data), num_workers=1
    )

    lines = []
    for step, (images, labels) in zip(range(1, args.steps + 1), loader, strict=False):
        x = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=layout).sub_(127).div_(74)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        lines.append(json.dumps({"step": step, "seconds": time.perf_counter()}))
    if rank == 0:
        (args.out / "metrics.jsonl").write_text("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

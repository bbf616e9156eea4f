"""The zoo's classifiers, the linen example and flax_nets.py's networks, in PyTorch."""

import torch
import torchvision
from shapes import HEADS, LAYERS, PATCH, VOCABULARY, WIDTH
from torch import nn


class WideBlock(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.entry = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False) if inputs != width else None

    def forward(self, x):
        y = self.entry(x)
        return self.branch(y).add_(self.shortcut(y) if self.shortcut else x)


class RowLSTM(nn.Module):
    def __init__(self, pixels, classes):
        super().__init__()
        self.lstm = nn.LSTM(3 * pixels, 128, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(128, classes))

    def forward(self, x):
        return self.head(self.lstm(x.permute(0, 2, 3, 1).flatten(2))[0].mean(1))


def wide_resnet(pixels, classes):
    widths = [(16, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)]
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 1, 1, bias=False),
        *(WideBlock(*block) for block in widths),
        *(nn.BatchNorm2d(256), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(256, classes),
    )


def lenet(pixels, classes):
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.MaxPool2d(2), nn.ReLU(inplace=True), nn.Flatten()),
        *(nn.Linear(64 * (pixels // 4) ** 2, 1024), nn.ReLU(inplace=True), nn.Dropout(0.4)),
        nn.Linear(1024, classes),
    )


def mlp(pixels, classes):
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(3 * pixels**2, 512), nn.ReLU(inplace=True), nn.Dropout(0.2)),
        *(nn.Linear(512, 512), nn.ReLU(inplace=True), nn.Dropout(0.2)),
        nn.Linear(512, classes),
    )


def example(pixels, classes, width=64):
    def stage(inputs, outputs):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True), nn.MaxPool2d(2)

    head = nn.Linear(2 * width * (pixels // 4) ** 2, classes)
    return nn.Sequential(*stage(3, width), *stage(width, 2 * width), nn.Flatten(), head)


def twice(inputs, width, conv=nn.Conv2d, norm=nn.BatchNorm2d):
    return nn.Sequential(
        *(conv(inputs, width, 3, padding=1, bias=False), norm(width), nn.ReLU(inplace=True)),
        *(conv(width, width, 3, padding=1, bias=False), norm(width), nn.ReLU(inplace=True)),
    )


class UNet(nn.Module):
    def __init__(self, pixels, classes):
        super().__init__()
        self.down = nn.ModuleList([twice(3, 32), twice(32, 64), twice(64, 128)])
        self.bottom, self.head = twice(128, 256), nn.Conv2d(32, 2, 1)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (128, 64, 32))
        self.merge = nn.ModuleList(twice(2 * n, n) for n in (128, 64, 32))

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(stage(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def volumes(pixels, classes):
    kinds = nn.Conv3d, nn.BatchNorm3d
    return nn.Sequential(
        *(twice(1, 16, *kinds), nn.MaxPool3d(2)),
        *(twice(16, 32, *kinds), nn.AvgPool3d(2)),
        *(twice(32, 64, *kinds), nn.AvgPool3d(2)),
        *(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, classes)),
    )


class Layer(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal, self.out = causal, nn.Linear(WIDTH, WIDTH)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Encoder(nn.Module):
    def __init__(self, length, causal):
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(length, WIDTH))
        self.layers = nn.Sequential(*(Layer(causal) for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, x):
        return self.layers(x + self.positions)


class ViT(nn.Module):
    def __init__(self, pixels, classes):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, WIDTH, PATCH, PATCH), nn.Linear(WIDTH, classes)
        self.encoder = Encoder((pixels // PATCH) ** 2, causal=False)

    def forward(self, x):
        return self.head(self.encoder(self.patches(x).flatten(2).transpose(1, 2)).mean(1))


def gpt(length, classes):
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), Encoder(length, causal=True), nn.Linear(WIDTH, VOCABULARY)
    )


OWN = {"wide-resnet": wide_resnet, "lenet": lenet, "mlp": mlp, "lstm": RowLSTM, "example": example}
OWN |= {"unet": UNet, "volumes": volumes, "vit": ViT, "gpt": gpt}
ALIASES = {"flax-resnet50": "resnet50", "mobilenet": "mobilenet_v2"}


def network(name, pixels, classes):
    if name in OWN:
        return OWN[name](pixels, classes)
    name = ALIASES.get(name, name)
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    if name.startswith("resnet"):
        options = {"zero_init_residual": True}
    if name == "mobilenet_v2":
        options = {"dropout": 0}
    return torchvision.models.get_model(name, num_classes=classes, **options)


def optimizer(name, parameters):
    """Of the kind that the model's recipe has, in PyTorch's fastest form."""
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 1e-4},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
    ]
    if name in ("lenet", "mlp", "lstm", "example", "vit", "gpt"):
        return torch.optim.AdamW(groups, lr=0.001, fused=True)
    return torch.optim.SGD(groups, lr=0.001, momentum=0.9, nesterov=True, fused=True)

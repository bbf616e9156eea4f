"""The zoo's classifiers, and the linen example, in PyTorch."""

import torch
import torchvision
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


OWN = {"wide-resnet": wide_resnet, "lenet": lenet, "mlp": mlp, "lstm": RowLSTM, "example": example}


def network(name, pixels, classes):
    if name in OWN:
        return OWN[name](pixels, classes)
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    if name.startswith("resnet"):
        options = {"zero_init_residual": True}
    return torchvision.models.get_model(name, num_classes=classes, **options)


def optimizer(name, parameters):
    """Of the kind that the model's recipe has, in PyTorch's fastest form."""
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 1e-4},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
    ]
    if name in ("lenet", "mlp", "lstm", "example"):
        return torch.optim.AdamW(groups, lr=0.001, fused=True)
    return torch.optim.SGD(groups, lr=0.001, momentum=0.9, nesterov=True, fused=True)

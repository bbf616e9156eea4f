"""The zoo's ResNets, in their fast forms, against torchvision's, on timm's weights."""

import numpy as np
import safetensors.torch
import torch
import torchvision
from huggingface_hub import hf_hub_download

import bspmpi
from bspmpi.models.resnet import ResNet
from bspmpi.storage.weights import read_weights
from bspmpi.training.state import weight_shapes
from bspmpi.trees import filled

NETWORKS = {
    "resnet18": ResNet((2, 2, 2, 2), 1000, bottleneck=False),
    "resnet50": ResNet((3, 4, 6, 3), 1000),
}


def largest_difference(name, samples, pixels):
    repository = f"timm/{name}.a1_in1k"
    x = np.random.default_rng(0).standard_normal((samples, pixels, pixels, 3), np.float32)
    peer = getattr(torchvision.models, name)().eval()
    peer.load_state_dict(
        safetensors.torch.load_file(hf_hub_download(repository, "model.safetensors"))
    )
    with torch.no_grad():
        expected = peer(torch.from_numpy(x).permute(0, 3, 1, 2)).numpy()

    network = NETWORKS[name]
    model = bspmpi.classifier(network)
    batch = {"image": x, "label": np.zeros(samples, int)}
    weights = filled(weight_shapes(model, batch), read_weights(repository).arrays, repository)
    logits = bspmpi.jit(lambda variables, x: network.apply(variables, x, False))
    found = logits({"params": weights["params"], **weights["model_state"]}, x)
    return np.abs(found - expected).max()


if __name__ == "__main__":
    print("| network | input | largest difference in a logit |\n|---|---|---|")
    for name in NETWORKS:
        for samples, pixels in ((8, 224), (2, 97)):
            difference = largest_difference(name, samples, pixels)
            print(f"| {name} | {samples} x {pixels} px | {difference:.1e} |", flush=True)

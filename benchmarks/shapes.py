"""The sizes that flax_nets.py and torch_nets.py share."""

LAYERS, WIDTH, HEADS, PATCH, VOCABULARY = 6, 384, 6, 16, 8192

# MobileNetV2's table 2: expansion, width, depth and stride.
MOBILE_STAGES = (
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2),
    (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1),
)  # fmt: skip

"""Two GANs on one small convolutional generator and critic. They need no labels."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bspmpi import DataInfo, Model, Objective, Recipe
from bspmpi.model import Batch, Optimizer
from bspmpi.models import check_settings
from bspmpi.models.layers import BatchNorm

_NOISE, _SHOWN, _SMALLEST_MAP = 64, 64, 4
_SMALL = nn.initializers.normal(0.02)
_CLIP = 0.01


def _halvings(shape: tuple[int, ...]) -> int:
    return max(1, ((max(shape[:2]) - 1) // _SMALLEST_MAP).bit_length())


class Generator(nn.Module):
    shape: tuple[int, ...]
    width: int

    @nn.compact
    def __call__(self, noise: jax.Array, train: bool) -> jax.Array:
        (height, width, channels), doublings = self.shape, _halvings(self.shape)
        rows, columns = -(-height >> doublings), -(-width >> doublings)
        widths = [self.width << min(level, 3) for level in reversed(range(doublings))]
        x = nn.Dense(rows * columns * widths[0], kernel_init=_SMALL)(noise)
        x = x.reshape(len(noise), rows, columns, -1)
        for features in (*widths[1:], channels):
            # A convolution whose channels unfold into pixels doubles the map (Shi et al. 2016).
            x = nn.Conv(4 * features, (3, 3), kernel_init=_SMALL)(nn.relu(BatchNorm(train)(x)))
            x = x.reshape(*x.shape[:3], 2, 2, features).swapaxes(2, 3)
            x = x.reshape(len(x), 2 * x.shape[1], -1, features)
        return x[:, :height, :width]


class Critic(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for level in range(_halvings(x.shape[1:])):
            # An even window covers all pixels alike, so the generator learns no chequerboard.
            size = min(4, *(side + 2 for side in x.shape[1:3]))
            x = nn.Conv(self.width << min(level, 3), (size, size), 2, 1, kernel_init=_SMALL)(x)
            x = nn.leaky_relu(x, 0.2)
        return nn.Dense(1, kernel_init=_SMALL)(x.reshape(len(x), -1))[:, 0]


def _gan(
    width: int,
    of_critic: Callable[[jax.Array, jax.Array], jax.Array],
    of_generator: Callable[[jax.Array], jax.Array],
    optimizers: tuple[Optimizer, Optimizer],
    repeats: int,
    recipe: Recipe,
) -> Model:
    """The losses are functions of the critic's scores, for real images and for generated ones."""
    critic = Critic(width)

    def generated(params: Any, state: Any, like: jax.Array, key: jax.Array, train: bool) -> Any:
        noise = jax.random.normal(key, (len(like), _NOISE), like.dtype)
        variables, generator = (
            {"params": params["generator"], **state},
            Generator(like.shape[1:], width),
        )
        return generator.apply(variables, noise, train, mutable=list(state))

    def score(params: Any, images: jax.Array) -> Any:
        return critic.apply({"params": params["critic"]}, images)

    @jax.jit
    def init(key: jax.Array, batch: Batch) -> tuple[Any, Any]:
        image, (first, second) = batch["image"][:1], jax.random.split(key)
        state = dict(Generator(image.shape[1:], width).init(first, jnp.zeros((1, _NOISE)), False))
        return {
            "generator": state.pop("params"),
            "critic": critic.init(second, image)["params"],
        }, state

    def critic_loss(params: Any, state: Any, batch: Batch, key: jax.Array, train: bool) -> Any:
        fakes, _ = generated(params, state, batch["image"], key, train)
        return of_critic(score(params, batch["image"]), score(params, fakes)), (state, {})

    def generator_loss(params: Any, state: Any, batch: Batch, key: jax.Array, train: bool) -> Any:
        fakes, state = generated(params, state, batch["image"], key, train)
        return of_generator(score(params, fakes)), (state, {})

    def sample(params: Any, state: Any, batch: Batch, key: jax.Array) -> Any:
        return generated(params, state, jnp.zeros((_SHOWN, *batch["image"].shape[1:])), key, False)[
            0
        ]

    objectives = [
        Objective("critic", critic_loss, optimizers[0], repeats),
        Objective("generator", generator_loss, optimizers[1]),
    ]
    return Model(init, recipe=recipe, objectives=objectives, images=True, inputs=[], sample=sample)


def wgan(data: DataInfo, width: int = 32, critic_steps: int = 5) -> Model:
    """Wasserstein GAN, with clipped weights"""
    check_settings(width=width, critic_steps=critic_steps)

    # Arjovsky et al. 2017: the critic's weights stay in a box, which bounds its slope.
    def into_box(updates: Any, params: Any) -> Any:
        return jax.tree.map(lambda u, p: jnp.clip(p + u, -_CLIP, _CLIP) - p, updates, params)

    def rmsprop(schedule: optax.Schedule) -> optax.GradientTransformation:
        return optax.rmsprop(schedule, eps_in_sqrt=False)

    optimizers = (lambda x: optax.chain(rmsprop(x), optax.stateless(into_box))), rmsprop
    recipe = Recipe(25, 64, 5e-4, None, 0, augment=False, demo_epochs=30)
    return _gan(
        width, lambda real, fake: fake - real, jnp.negative, optimizers, critic_steps, recipe
    )


def lsgan(data: DataInfo, width: int = 32) -> Model:
    """Least-squares GAN"""
    check_settings(width=width)

    def adam(schedule: optax.Schedule) -> optax.GradientTransformation:
        return optax.adam(schedule, b1=0.5)

    # Mao et al. 2017, with 1 as the target for real images and 0 for generated ones.
    def of_critic(real: jax.Array, fake: jax.Array) -> jax.Array:
        return ((real - 1) ** 2 + fake**2) / 2

    recipe = Recipe(25, 64, 5e-4, None, 0, augment=False, demo_epochs=40)
    return _gan(width, of_critic, lambda fake: (fake - 1) ** 2 / 2, (adam, adam), 1, recipe)

"""Sliding windows as slices, which XLA fuses into vectorised loops on CPUs."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bspmpi.compiler.fusion import apart

_FEW_CHANNELS = 8


class Axis(NamedTuple):
    """Tap `t` of output `p` sees the input at `p * stride + t * dilation - before`."""

    length: int
    outputs: int
    window: int = 1
    stride: int = 1
    before: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        """From a tap's first position to just past its last."""
        return (self.outputs - 1) * self.stride + 1

    @property
    def after(self) -> int:
        """Negative where no window reaches the last pixels."""
        return self.span + (self.window - 1) * self.dilation - self.length - self.before

    @property
    def slides(self) -> bool:
        return (self.window, self.stride, self.before, self.outputs) != (1, 1, 0, self.length)

    @property
    def tiles_the_map(self) -> bool:
        return self.window == self.stride and self.dilation == 1

    @property
    def transposed(self) -> "Axis":
        """If the stride is 1, how the mirrored window slides back from outputs to inputs."""
        before = (self.window - 1) * self.dilation - self.before
        return self._replace(length=self.outputs, outputs=self.length, before=before)

    def slices(self, padded: jax.Array, place: int) -> list[jax.Array]:
        """For each tap, what it sees at every output position."""
        starts = range(0, self.window * self.dilation, self.dilation)
        return [lax.slice_in_dim(padded, x, x + self.span, self.stride, place) for x in starts]


Axes = tuple[Axis, ...]
"""An array's axes from the second on. Windows do not slide along the first or any later ones."""


def tap_count(axes: Axes) -> int:
    return math.prod(axis.window for axis in axes)


def padded(x: jax.Array, axes: Axes, fill: float = 0) -> jax.Array:
    """Behind a barrier, or XLA would compute `x` and test its bounds again for each tap."""
    x = _with_margins(x, [(axis.before, axis.after) for axis in axes], fill)
    return apart(x) if tap_count(axes) > 1 else x


def taps(x: jax.Array, axes: Axes, fill: float = 0) -> list[jax.Array]:
    """For each place in the window, row by row, what it sees at every output position."""
    seen = [padded(x, axes, fill)]
    for place, axis in enumerate(axes, 1):
        seen = [tap for strip in seen for tap in axis.slices(strip, place)]
    return seen


def patch_matrix(x: jax.Array, axes: Axes) -> tuple[jax.Array, int]:
    """All that each output sees, and the matrix's axis that runs over the taps and channels.

    It is gathered an axis at a time, which copies the longest runs.
    """
    x, backwards = padded(x, axes), list(enumerate(axes, 1))[::-1]
    if x.shape[-1] < _FEW_CHANNELS and any(a.window > 1 and not a.tiles_the_map for a in axes):
        x = apart(jnp.moveaxis(x, -1, 0))  # A run of pixels then fills a vector.
        for place, axis in backwards:
            x = apart(jnp.concatenate(axis.slices(x, place + 1)))
        return x.reshape(len(x), -1), 0
    for place, axis in backwards:
        if axis.tiles_the_map:
            x = x.reshape(*x.shape[:place], -1, axis.window, *x.shape[place + 1 :])
            x = jnp.moveaxis(x, place + 1, -2)
        else:
            x = jnp.stack(axis.slices(x, place), axis=-2)
        x = x.reshape(*x.shape[:-2], -1)
        x = apart(x) if axis.window > 1 else x
    return x.reshape(-1, x.shape[-1]), 1


def scattered(
    term: Callable[..., jax.Array], sources: Sequence[jax.Array], axes: Axes
) -> jax.Array:
    """The transpose of `taps`: each input's sum of `term(tap, *sources)` over what sees it.

    Inputs a stride apart are seen by the same taps, so each such grid is a sum of slices.
    """
    sizes = [-(-axis.length // axis.stride) for axis in axes]
    meetings = [_meetings(axis) for axis in axes]
    shifts = [[shift for _, shift in each] for each in meetings]
    margins = [
        (-min(own), max(own) + size - axis.outputs)
        for own, size, axis in zip(shifts, sizes, axes, strict=True)
    ]
    sources = apart([_with_margins(x, margins, 0) for x in sources])

    grids: dict[tuple[int, ...], list[jax.Array]] = {}
    for tap, meeting in enumerate(itertools.product(*meetings)):
        starts = [shift + low for (_, shift), (low, _) in zip(meeting, margins, strict=True)]
        where = (slice(None), *(slice(x, x + size) for x, size in zip(starts, sizes, strict=True)))
        phases = tuple(phase for phase, _ in meeting)
        grids.setdefault(phases, []).append(term(tap, *(source[where] for source in sources)))
    nothing = jnp.zeros_like(next(iter(grids.values()))[0])

    def woven(phases: tuple[int, ...]) -> jax.Array:
        if len(phases) == len(axes):
            return functools.reduce(jnp.add, grids.get(phases, [nothing]))
        place, axis = len(phases) + 1, axes[len(phases)]
        x = jnp.stack([woven((*phases, phase)) for phase in range(axis.stride)], place + 1)
        x = x.reshape(*x.shape[:place], -1, *x.shape[place + 2 :])
        return lax.slice_in_dim(x, 0, axis.length, axis=place)

    return woven(())


def _meetings(axis: Axis) -> list[tuple[int, int]]:
    """For each tap, the first input that it could see, and the output for which it would."""
    places = [divmod(tap * axis.dilation - axis.before, axis.stride) for tap in range(axis.window)]
    return [(phase, -shift) for shift, phase in places]


def _with_margins(x: jax.Array, margins: Sequence[tuple[int, int]], fill: float) -> jax.Array:
    every = [(0, 0), *margins, *[(0, 0)] * (x.ndim - 1 - len(margins))]
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(*pair, 0) for pair in every])

"""One rank's batches of one split. This is what a loader process runs."""

import numpy as np

from bspmpi.loaders.columns import Array
from bspmpi.loaders.crops import RANDOM_NUMBERS
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.shuffling import AUGMENTATION, Indices, uniform
from bspmpi.loaders.views import Fields, View


class Batches:
    def __init__(self, view: View, sampler: Sampler) -> None:
        self.view, self.sampler = view, sampler
        self._stored = view.stored
        blocked = (column.block_edges for column in self._stored if column.block_edges)
        self._edges = np.array(next(blocked, ()))
        self._followed: int | None = None

    @property
    def fields(self) -> Fields:
        rows = self.sampler.local_size
        return {name: ((rows, *shape), dtype) for name, (shape, dtype) in self.view.fields.items()}

    def fill(
        self, counter: int, batch: dict[str, Array], worker: int = 0, workers: int = 1
    ) -> None:
        """Fills the rows that fall to this one of the rank's loader processes."""
        view, (epoch, position) = self.view, self.sampler.place(counter)
        if view.train:
            self._hold_blocks(epoch, position)
        indices = self.sampler.indices(counter)
        rows = self._own_rows(indices, worker, workers)
        indices = indices[rows]
        if view.crop or view.transform or view.draws:
            seed = self.sampler.seed
            numbers = uniform(
                seed, AUGMENTATION, epoch, indices[:, None], np.arange(RANDOM_NUMBERS)
            )
            for row, index, own in zip(rows, indices.tolist(), numbers.tolist(), strict=True):
                out = {name: array[row, ...] for name, array in batch.items()}
                view.write(index, view.sample(index, seed, epoch), own, out)
        elif len(rows):
            for name, array in batch.items():
                values = view.columns[name].take(indices)
                array[rows] = view.store(name, values, np.empty(values.shape, array.dtype))

    def _own_rows(self, indices: Indices, worker: int, workers: int) -> Indices:
        if workers == 1 or not len(self._edges):
            return np.arange(worker, len(indices), workers)
        # By block, so that just one process unpacks each.
        return np.flatnonzero(np.searchsorted(self._edges, indices, "right") % workers == worker)

    def _hold_blocks(self, epoch: int, position: int) -> None:
        for column in self._stored:
            if epoch != self._followed:
                column.follow(self.sampler.block_order(epoch))
            column.forget_before(position)
        self._followed = epoch

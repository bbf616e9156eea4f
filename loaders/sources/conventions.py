"""What other tools mean by what they store: Fuel's splits, NetCDF's packing, tables' fields."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Array, Piece, as_text, is_text

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_FUEL_FIELDS = {"split", "source", "start", "stop"}
_MOST_BYTES_SKIPPED = 64 << 10


def _like(piece: Piece, **changes: Any) -> dict[str, Any]:
    """The fields for a piece that is made out of another."""
    return {x.name: getattr(piece, x.name) for x in dataclasses.fields(Piece)} | changes


@dataclass(frozen=True)
class _Field(Piece):
    table: Piece
    key: str

    def read(self, start: int, stop: int, axis: int) -> Array:
        if axis and len(self.shape) > len(self.table.shape):
            return self.read(0, self.shape[0], 0)[..., start:stop]
        return np.ascontiguousarray(self.table.read(start, stop, axis)[self.key])


def fields_of(piece: Piece) -> Iterator[Piece]:
    """An array for each field of a table, or else the piece itself."""
    if not piece.dtype.names:
        yield piece
    for key in piece.dtype.names or ():
        dtype = piece.dtype[key]
        own = _like(piece, name=f"{piece.name}/{key}", dtype=dtype.base)
        own["shape"] = piece.shape + dtype.shape
        own["chunks"] = piece.chunks and piece.chunks + dtype.shape
        yield from fields_of(_Field(**own, table=piece, key=key))


def is_axis(dataset: h5py.Dataset) -> bool:
    """Whether it is a dimension scale with no value for each sample, such as NetCDF's `y`."""
    if "CLASS" not in dataset.attrs or not dataset.is_scale or is_text(dataset.dtype):
        return False
    if as_text(np.asarray(dataset.attrs.get("NAME", "")))[0].startswith(_BARE_DIMENSION):
        return True
    return any(axis for _, axis in dataset.attrs.get("REFERENCE_LIST", ()))


@dataclass(frozen=True)
class _Unpacked(Piece):
    packed: Piece
    unsigned: bool
    scale: float
    offset: float
    missing: tuple[float, ...]

    def read(self, start: int, stop: int, axis: int) -> Array:
        stored = self.packed.read(start, stop, axis)
        missing = np.isin(stored, self.missing)
        if self.unsigned:
            stored = stored.view(stored.dtype.str.replace("i", "u"))
        if self.dtype.kind == "f":
            values: Array = stored.astype(self.dtype) * self.scale + self.offset
            values[missing] = np.nan
            return values
        if missing.any():
            raise UsageError(
                f"{self.name} in {self.path} holds {stored[missing][0]}, which its _FillValue or "
                "missing_value marks as missing. Take those samples out, or delete the attribute "
                "if that is an ordinary value."
            )
        return stored


def unpacked(piece: Piece, attributes: h5py.AttributeManager) -> Piece:
    """By NetCDF's attributes. Missing values become NaN, and are refused among integers."""
    keys = ("scale_factor", "add_offset", "_FillValue", "missing_value")
    present = set(attributes) if piece.dtype.kind in "iuf" else set()
    found = {key: np.ravel(attributes[key]) for key in keys if key in present}
    for key, value in found.items():
        if value.dtype.kind not in "iuf" or (value.size != 1 and key != "missing_value"):
            fault = f"the {key} of {piece.name} in {piece.path} is not one number. Correct it."
            return dataclasses.replace(piece, fault=fault)
    marks = [x for key in keys[2:] if key in found for x in found[key].tolist()]
    missing = tuple(mark for mark in marks if not math.isnan(mark))
    factors = [found[key] for key in keys[:2] if key in found]
    unsigned = "_Unsigned" in present and as_text(np.asarray(attributes["_Unsigned"])) == ["true"]
    if not (factors or missing or unsigned):
        return piece
    dtype = np.dtype(piece.dtype.str.replace("i", "u")) if unsigned else piece.dtype
    return _Unpacked(
        **_like(piece, dtype=np.result_type(dtype, "f4", *factors) if factors else dtype),
        packed=piece,
        unsigned=unsigned,
        scale=float(found.get("scale_factor", [1])[0]),
        offset=float(found.get("add_offset", [0])[0]),
        missing=missing,
    )


@dataclass(frozen=True)
class _Rows(Piece):
    whole: Piece
    rows: range | Array = field(compare=False)

    def read(self, start: int, stop: int, axis: int) -> Array:
        if axis and len(self.shape) > 1:
            return self.read(0, self.shape[0], 0)[..., start:stop]
        rows = self.rows[start:stop]
        if isinstance(rows, range):
            return self.whole.read(rows.start, rows.stop, 0)
        wanted, places = np.unique(rows, return_inverse=True)
        row_bytes = max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1)
        near = max(self.chunks[0] if self.chunks else 1, _MOST_BYTES_SKIPPED // row_bytes)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > near) + 1)
        parts = [self.whole.read(int(x[0]), int(x[-1]) + 1, 0)[x - x[0]] for x in runs]
        return np.concatenate(parts)[places]


def in_fuel_splits(
    path: Path, file: h5py.File, pieces: list[Piece]
) -> tuple[list[Piece], list[str]]:
    """The rows that Fuel's `split` attribute gives each split, and the names of what is left."""
    table = np.ravel(file.attrs.get("split", ()))
    if not set(table.dtype.names or ()) >= _FUEL_FIELDS:
        return pieces, []
    by_name = {piece.name.strip("/"): piece for piece in pieces}
    sources = as_text(table["source"])
    found = [x for name, x in by_name.items() if name in names.CLASS_NAMES - set(sources)]
    unused = [x.name for name, x in by_name.items() if name not in sources and x not in found]
    for split, source, entry in zip(as_text(table["split"]), sources, table, strict=True):
        facts = dict(zip(entry.dtype.names, entry, strict=True))
        if not facts.get("available", True):
            continue
        if not names.split_in(split):
            unused.append(f"{split}/{source}")
            continue
        rows: range | Array = range(int(facts["start"]), int(facts["stop"]))
        least, most = facts["start"], facts["stop"] - 1
        if facts.get("indices"):
            rows = file[facts["indices"]][...].ravel().astype(np.int64)
            least, most = np.min(rows, initial=0), np.max(rows, initial=0)
        whole = by_name.get(source)
        if not whole or least < 0 or most >= whole.shape[0]:
            raise UsageError(
                f"the split attribute of {path} gives {split} rows {least} to {most} of {source}, "
                "which the file does not hold. Correct the attribute."
            )
        own = _like(whole, name=f"/{split}/{source}", shape=(len(rows), *whole.shape[1:]))
        if len(rows):
            found.append(_Rows(**own, whole=whole, rows=rows))
    return found, unused

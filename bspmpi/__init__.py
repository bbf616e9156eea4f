"""Bulk-synchronous data-parallel training for JAX on MPI."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bspmpi.classifiers import Network as Network
    from bspmpi.classifiers import classifier as classifier
    from bspmpi.compiler.rewriting import jit as jit
    from bspmpi.errors import UsageError as UsageError
    from bspmpi.exchanger.link import Link as Link
    from bspmpi.exchanger.rules import LocalRule as LocalRule
    from bspmpi.exchanger.rules import Rule as Rule
    from bspmpi.exchanger.standalone import Exchanger as Exchanger
    from bspmpi.exchanger.transports.mpi import MpiTransport as MpiTransport
    from bspmpi.loaders.spec import DataInfo as DataInfo
    from bspmpi.model import Model as Model
    from bspmpi.model import Objective as Objective
    from bspmpi.model import Recipe as Recipe
    from bspmpi.storage.weights import load as load
    from bspmpi.training.fit import Progress as Progress
    from bspmpi.training.fit import fit as fit

# Imported on first use: loader processes import this package, and must start neither JAX nor MPI.
_HOMES = {
    "DataInfo": "loaders.spec",
    "Exchanger": "exchanger.standalone",
    "Link": "exchanger.link",
    "LocalRule": "exchanger.rules",
    "Model": "model",
    "MpiTransport": "exchanger.transports.mpi",
    "Network": "classifiers",
    "Objective": "model",
    "Progress": "training.fit",
    "Recipe": "model",
    "Rule": "exchanger.rules",
    "UsageError": "errors",
    "classifier": "classifiers",
    "fit": "training.fit",
    "jit": "compiler.rewriting",
    "load": "storage.weights",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bspmpi' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bspmpi.{_HOMES[name]}"), name)

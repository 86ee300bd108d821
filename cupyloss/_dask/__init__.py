"""The operators on Dask arrays: graphs whose tasks call the public functions on chunks."""

from cupyloss._dask.getitem import evaluate_getitem
from cupyloss._dask.losses import evaluate_loss

__all__ = ["evaluate_getitem", "evaluate_loss"]

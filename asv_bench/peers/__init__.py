"""The implementations that are timed. Each is imported only by the process that runs it.

Where a library has two good ways to do something, both run, as ``name`` and ``name/form``.
Reports keep the faster.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from asv_bench.cases import YARDSTICK, Case
from asv_bench.devices import get_device
from asv_bench.peers.base import Peer
from asv_bench.peers.formulas import Formulas

_PLAIN_OPTIONS = {"skew", "deterministic", "check", "labels"}
_TORCH_OPTIONS = {"gamma", "weight", "ignore_index", "label_smoothing", "p", "swap"}


def _takes(case: Case, options: set[str] = _PLAIN_OPTIONS) -> bool:
    allowed = options | _PLAIN_OPTIONS | ({"axis"} if case.op == "dice" else set())
    return case.op != YARDSTICK and all(key in allowed for key, _ in case.options)


def _has_formula(case: Case) -> bool:
    return (
        _takes(case)
        and case.option("axis", 1) == 1
        and (case.op == "getitem" or hasattr(Formulas, case.op))
    )


def _plain(case: Case) -> bool:
    # Neither NumPy nor CuPy differentiates, and `cupy.add.at` refuses bfloat16.
    return _has_formula(case) and (case.pass_ == "fwd" if case.is_loss else case.dtype != "bf16")


def _eager(case: Case) -> bool:
    return _takes(case, _TORCH_OPTIONS) and (
        case.is_elementwise or case.op in ("getitem", "dice", "ctc") or len(case.shape) == 2
    )


def _compiled(case: Case) -> bool:
    # Inductor would copy a misaligned input that it cannot see to be a view.
    # It has no CTC of its own.
    return _eager(case) and case.layout != "o" and case.op != "ctc"


def _jax(case: Case) -> bool:
    # JAX has no strides, and no float64 by default.
    return _has_formula(case) and case.layout in ("c", "zipf") and case.dtype != "f64"


def _sums_16_bits(case: Case) -> bool:
    return case.op == "getitem" and case.dtype in ("f16", "bf16")


class Entry(NamedTuple):
    where: str
    package: str
    supports: Callable[[Case], bool]


PEERS = {
    "cupyloss": Entry("ours.Cupyloss", "cupyloss", lambda case: True),
    "numpy": Entry("plain.Plain", "numpy", _plain),
    "cupy": Entry("plain.Plain", "cupy", _plain),
    "eager": Entry("pytorch.Eager", "torch", _eager),
    "index_add": Entry("pytorch.IndexAdd", "torch", lambda c: c.op == "getitem" and _eager(c)),
    "compile": Entry("pytorch.Compiled", "torch", _compiled),
    "compile/onehot": Entry("pytorch.OneHot", "torch", lambda c: c.op == "margin" and _compiled(c)),
    "compile/f32": Entry("pytorch.Float32", "torch", lambda c: _sums_16_bits(c) and _compiled(c)),
    "jax": Entry("xla.Jit", "jax", _jax),
    "jax/onehot": Entry("xla.OneHot", "jax", lambda c: c.op in ("ce", "margin") and _jax(c)),
    "jax/f32": Entry("xla.Float32", "jax", lambda c: _sums_16_bits(c) and _jax(c)),
    "liger": Entry("liger.Liger", "liger_kernel", lambda c: c.op == "ce" and _eager(c)),
}
GPU_PEERS = ("cupy", "eager", "index_add", "compile", "jax", "liger")


def library(peer: str) -> str:
    """Return the name of `peer` without its form."""
    return peer.partition("/")[0]


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(PEERS[peer].package) is not None


@functools.cache
def get_peer(name: str, kind: str) -> Peer:
    module, _, attribute = PEERS[name].where.partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)(get_device(kind))

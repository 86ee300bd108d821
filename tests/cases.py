"""The one table of cases. Every backend, the compile gates and the sanitizer run it.

Each distinct kernel costs a compilation, so this is a covering set: a case picks one strategy of a
planner, and options and dtypes are spread over the cases. `test_coverage` keeps it complete.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from zlib import crc32

import numpy as np

from tests.arrays import BF16, F16, F32, F64, FLOATS, Placement, arrange
from tests.losses import LABELLED_PROBE, NLL, PAIRED_PROBE, SPARSE_FOCAL
from tests.operators import (
    BINARY,
    CROSS_ENTROPY,
    FOCAL,
    MULTI_MARGIN,
    REPRESENTATIVES,
    TRIPLET,
    Random,
    draw_getitem,
)
from tests.problems import BACKWARD, FUSED, HESSIAN, VALUE, OnHost, Problem

# Planners scale their thresholds with a device's figures. On these, small arrays take the paths
# that large ones take on a real device.
CLUSTERS = {"multiprocessors": 24, "max_threads": 256, "shared_per_block": 48 * 1024}
"""Leaves a GPU the clusters that it has. The emulator has none, and takes the portable path."""
SMALL = CLUSTERS | {"multiprocessors": 2, "cluster_blocks": 1}
WIDE = SMALL | {"narrow_limit": 16}
"""Forces 64-bit indices."""
VECTOR_ATOMICS = SMALL | {"atomic_floats": 4}
CRAMPED = SMALL | {"shared_per_block": 6 * 1024}
"""Has room for no tile of whole rows."""
UNBUCKETED = SMALL | {"shared_per_multiprocessor": 16 * 1024}
"""Has no room for a bucket of getitem's entries, so that short rows take a whole sort."""
UNSTAGED = SMALL | {"shared_per_block": 24 * 1024}
"""Has no room for a long column of getitem's entries, so that the last axis takes a whole sort."""
ONE_WAVE = SMALL | {"max_threads": 64, "shared_per_block": 24 * 1024}
"""Deals getitem's entries in more tiles than a block can look at together."""
TINY_BLOCKS = SMALL | {"multiprocessors": 64, "max_threads": 64}
"""Gives so many partial sums that adding them takes more than one block."""


@dataclass(frozen=True)
class Case:
    id: str
    problem: Callable[[], Problem]
    methods: tuple[str, ...]
    device: dict
    """Figures that replace the device's own."""
    wave: int
    """The width at which the emulator runs it."""

    def run(self, backend):
        """Make this case's calls and return their results, unchecked and still on `backend`."""
        problem = self.problem()
        return [problem.on(backend).call(method) for method in self.methods]


CASES = []


def add(name, problem, methods, device, wave):
    assert name not in {case.id for case in CASES}
    # By name and not by position, so that a new case changes no other.
    wave = wave or (32, 64)[crc32(name.encode()) % 2]
    CASES.append(Case(name, problem, methods, device, wave))


def case(name, loss, *array, methods=(FUSED,), device=SMALL, wave=None, **arguments):
    add(name, partial(loss.draw, *array, **arguments), methods, device, wave)


def getitem(name, *array, device=SMALL, wave=None, **options):
    add(f"getitem-{name}", partial(draw_getitem, *array, **options), (VALUE,), device, wave)


def indices(high, shape, dtype=np.int64, layout="", *, low=0, seed=1):
    return arrange(np.random.default_rng(seed).integers(low, high, shape).astype(dtype), layout)


def mask(shape, layout=""):
    return arrange(np.random.default_rng(2).random(shape) < 0.4, layout)


BOTH = ("logits", "targets")
EITHER = {"methods": (VALUE, FUSED)}
INF = float("inf")
FORTRAN, CHANNELS_LAST = Random(layout="fortran"), Random(layout="channels-last")

# Every loss with its defaults, on a device of full size: each call, and each dtype.
for loss in REPRESENTATIVES.values():
    case(f"{loss}-float32", loss, (37, 24), methods=loss.methods, device={}, wave=32)
    for dtype in FLOATS:
        if dtype != F32:
            case(f"{loss}-{dtype}", loss, (37, 24), dtype, device={})

# The elementwise losses.
case("elements-one-block-sum", FOCAL, (301,), reduction="sum", methods=(VALUE,))
case("elements-two-stage-sum", FOCAL, (70_001,), BF16, reduction="mean", **EITHER)
case("elements-scalar", FOCAL, (), wave=32)
case("elements-empty", FOCAL, (0, 5), reduction="mean", wave=32)
case("elements-fortran", FOCAL, (9, 7, 5), F32, "fortran", wave=32)
case("elements-integer-logits", FOCAL, (50,), np.int32, targets=Random(dtype=bool), gamma=0.5)
case("elements-strided", FOCAL, (45, 31), F16, "stepped", gamma=1.5, alpha=None)
case("elements-reversed", BINARY, (2000, 3, 5), F32, "reversed", reduction="sum", wrt=BOTH)
case("elements-mirrored", FOCAL, (45, 31), BF16, Placement(steps=(1, -1)), reduction="none")
case(
    "elements-padded-rows", FOCAL, (45, 32), BF16, "padded", targets=Random(dtype=np.uint8), gamma=0
)
case("elements-offset", FOCAL, (1027,), F16, "offset", gamma=1, alpha=-1)
case("elements-twice-offset", FOCAL, (1027,), BF16, "twice-offset", targets=Random(layout="offset"))
case("elements-ragged", BINARY, (45, 32), F16, "ragged")
case("elements-ragged-odd", FOCAL, (45, 31), BF16, "ragged", reduction="none")
case("elements-ragged-even", BINARY, (45, 28), F16, "padded", methods=(VALUE,))
case("elements-misaligned", FOCAL, (515,), F64, "misaligned", wrt=BOTH, gamma=3)
case("elements-broadcast-column", FOCAL, (45, 32), sample_weight=Random((45, 1)), divisor=Random())
case("elements-broadcast-row", BINARY, (450, 40), BF16, pos_weight=Random(dtype=F32))
case("elements-straddling-row", BINARY, (451, 7), F16, pos_weight=Random(), reduction="none")
case(
    "elements-straddling-pairs",
    FOCAL,
    (9, 7, 2),
    BF16,
    "ragged",
    sample_weight=Random((9, 1, 1), F32),
)
case("elements-straddling-column", FOCAL, (451, 3), targets=Random((451, 1), np.int64), divisor=7)
case(
    "elements-upstream",
    FOCAL,
    (40, 24),
    F16,
    grad_output=Random(),
    methods=(BACKWARD,),
    wrt="targets",
)
case(
    "elements-loss-scale", BINARY, (40, 24), F16, grad_output=Random(dtype=F32), methods=(BACKWARD,)
)
case("elements-tiled", FOCAL, (150, 131), targets=FORTRAN, wrt=BOTH, wave=64)
case(
    "elements-tiled-sum",
    FOCAL,
    (3, 70, 9, 11),
    BF16,
    targets=Random(dtype=bool, layout="channels-last"),
    reduction="sum",
)
case(
    "elements-tiled-value",
    BINARY,
    (97, 91),
    F16,
    targets=FORTRAN,
    reduction="none",
    methods=(VALUE,),
)
case("elements-tiled-few-channels", FOCAL, (3, 3, 13, 17), F16, targets=CHANNELS_LAST)
case("elements-patches", FOCAL, (148, 164), targets=FORTRAN, wrt=BOTH, wave=64)
case(
    "elements-patches-sum",
    FOCAL,
    (400, 200),
    BF16,
    targets=FORTRAN,
    reduction="sum",
    methods=(VALUE,),
)
case(
    "elements-patches-narrow",
    BINARY,
    (3, 12, 10, 9),
    F16,
    "channels-last",
    targets=Random(dtype=bool),
    pos_weight=Random((12, 1, 1)),
    sample_weight=Random((3, 1, 10, 9)),
    reduction="none",
)
case("elements-patches-wide", BINARY, (200, 270), F64, targets=FORTRAN, device=WIDE)
case(
    "elements-tiled-odd",
    FOCAL,
    (141, 645),
    BF16,
    targets=FORTRAN,
    reduction="mean",
    wave=32,
    **EITHER,
)
case(
    "elements-tiled-weights",
    BINARY,
    (70, 383),
    F16,
    "offset",
    targets=Random(dtype=bool, layout="fortran reversed"),
    pos_weight=Random(),
    sample_weight=Random(dtype=F32, layout="fortran"),
    device=UNBUCKETED,
)
case(
    "elements-rank-8",
    FOCAL,
    (2, 3) * 4,
    F32,
    "reversed",
    targets=Random((2, 1) * 4),
    reduction="sum",
)
case("elements-wide", FOCAL, (9001,), F16, reduction="sum", device=WIDE)
case("elements-wide-strided", BINARY, (61, 33), F32, "stepped", reduction="none", device=WIDE)
case("elements-wide-tiled", BINARY, (201, 270), F64, targets=FORTRAN, device=WIDE)
case("elements-hessian", FOCAL, (501,), F64, gamma=1.5, sample_weight=Random(), methods=(HESSIAN,))
case("elements-hessian-positive", FOCAL, (501,), positive=True, methods=(HESSIAN,))
case("elements-hessian-weighted", BINARY, (50, 8), BF16, pos_weight=Random(), methods=(HESSIAN,))

case("elements-labels", SPARSE_FOCAL, (451, 80), BF16, reduction="mean", ignore_index=3, **EITHER)
case("elements-labels-odd", SPARSE_FOCAL, (3, 151, 91), F16, labels=Random(dtype=np.uint8))
case("elements-labels-across", SPARSE_FOCAL, (3, 7, 40), axis=1, ignore_index=7, device=WIDE)
case(
    "elements-labels-many",
    SPARSE_FOCAL,
    (9000, 2),
    reduction="mean",
    ignore_index=2,
    methods=(VALUE,),
)
case("rows-all-masked", TRIPLET, (45, 3), sample_weight=0)

# Fold: gradients of inputs that were broadcast.
case("fold-columns", FOCAL, (30, 24), targets=Random((24,)), wrt=BOTH)
case("fold-rows", BINARY, (24, 300), BF16, targets=Random((24, 1)), wrt="targets")
case("fold-two-stages", FOCAL, (9000, 3), F16, targets=Random((3,)), wrt=BOTH, reduction="mean")
case(
    "fold-alone",
    FOCAL,
    (30, 24),
    targets=Random((24,)),
    wrt="targets",
    methods=(BACKWARD,),
    wave=32,
)
case(
    "fold-alone-wide",
    BINARY,
    (5, 300),
    F16,
    targets=Random((5, 1)),
    wrt="targets",
    methods=(BACKWARD,),
    device=WIDE,
    wave=64,
)
case("fold-split-rows", TRIPLET, (2, 30_000), anchor=Random((1, 30_000)), margin=1e4)
case("fold-tiled-rows", TRIPLET, (300, 5), negative=Random((1, 5)), reduction="none")
case("fold-to-scalar", BINARY, (30_000,), F64, targets=Random(()), wrt=BOTH)
case("fold-empty", FOCAL, (0, 24), targets=Random((24,)), wrt=BOTH)
case("fold-anchor", TRIPLET, (40, 32), anchor=Random((1, 32)))
case(
    "fold-all-pairs",
    TRIPLET,
    (6, 5, 16),
    BF16,
    positive=Random((6, 1, 16)),
    negative=Random((1, 5, 16)),
)
case("fold-packs-of-two", TRIPLET, (70, 30), F16, "offset", anchor=Random((1, 30)), swap=True)
case("fold-across-rows", TRIPLET, (24, 64), anchor=Random((24, 1)), axis=0)
case(
    "fold-weighted-packs",
    FOCAL,
    (600, 16),
    F16,
    targets=Random((16,)),
    sample_weight=Random((600, 1)),
    wrt=BOTH,
    reduction="none",
)
case("fold-wide", BINARY, (7, 300, 5), targets=Random((7, 1, 5)), wrt=BOTH, device=WIDE)


def grouped(name, shape, common, *array, held=("anchor", "positive"), **arguments):
    """Triplets whose `held` inputs have the shape `common`."""
    inputs = {x: Random(common if x in held else shape) for x in ("anchor", "positive", "negative")}
    case(f"grouped-{name}", TRIPLET, shape, *array, **inputs | arguments)


# Rows in groups that have inputs in common.
grouped("negatives", (9, 13, 96), (9, 1, 96), BF16, wave=32, **EITHER)
grouped("in-parts", (701, 77), (1, 77), reduction="none", methods=(BACKWARD,), swap=True, wave=64)
grouped(
    "by-waves", (30, 3, 1100), (1, 3, 1100), F16, held=["negative"], sample_weight=Random(), wave=32
)
grouped("alone", (3, 250, 20), (3, 1, 20), F64, held=["anchor"], wrt="anchor", device=WIDE, wave=64)
grouped("odd", (5, 11, 123), (5, 1, 123), BF16, methods=(VALUE,), reduction="none", wave=64)
grouped("beside-a-fold", (7, 9, 32), (7, 1, 32), negative=Random((1, 9, 32)), p=1)

# Rows: the losses along an axis.
SMOOTH = {"label_smoothing": 0.1, "weight": Random(dtype=F32)}
case("rows-one-sample", CROSS_ENTROPY, (24,), wave=32)
case("rows-one-class", MULTI_MARGIN, (50, 1))
case("rows-empty", CROSS_ENTROPY, (0, 24), reduction="mean", **EITHER)
case("rows-empty-long", CROSS_ENTROPY, (0, 24_000), BF16, reduction="mean")
case("rows-integer-scores", MULTI_MARGIN, (20, 8), np.int16, labels=Random(dtype=np.uint64), p=2)
case(
    "rows-sub-wave", CROSS_ENTROPY, (700, 64), BF16, reduction="sum", labels=Random(dtype=np.int32)
)
case("rows-uneven", CROSS_ENTROPY, (1500, 72), BF16, methods=(VALUE,))
case("rows-uneven-long", MULTI_MARGIN, (1500, 136), F16, methods=(VALUE,))
case("rows-ragged-tiles", CROSS_ENTROPY, (901, 150), BF16, ignore_index=3, **EITHER)
case("rows-double-tiles", TRIPLET, (101, 120), F64, swap=True)
case("rows-odd-vectors", CROSS_ENTROPY, (500, 28), reduction="mean")
case("rows-sub-wave-margin", MULTI_MARGIN, (700, 32), p=2, weight=Random(), margin=0.7)
case("rows-sub-wave-triplet", TRIPLET, (300, 64), F16, swap=True, reduction="none")
case("rows-wave", CROSS_ENTROPY, (70, 1024), F16, **EITHER, **SMOOTH)
case("rows-wave-margin", MULTI_MARGIN, (21, 512), reduction="none", grad_output=Random())
case("rows-wave-triplet", TRIPLET, (70, 512), BF16, p=1, sample_weight=Random())
case("rows-block", CROSS_ENTROPY, (9, 2048), reduction="mean", ignore_index=-100)
case("rows-block-margin", MULTI_MARGIN, (9, 4096), BF16, methods=(BACKWARD,), divisor=Random())
case("rows-block-triplet", TRIPLET, (9, 1024), p=3, swap=True)
case("rows-long", CROSS_ENTROPY, (9, 24_000), BF16, **EITHER)
case("rows-long-many", CROSS_ENTROPY, (23, 9001), F16, reduction="mean", ignore_index=5)
case("rows-long-margin", MULTI_MARGIN, (9, 10_000), p=2, reduction="sum")
case("rows-long-triplet", TRIPLET, (9, 6000), F64, p=INF)
case("rows-odd", CROSS_ENTROPY, (21, 1027), F16, "offset", labels=Random(layout="stepped"))
case("rows-twice-offset", MULTI_MARGIN, (21, 520), BF16, "twice-offset")
case("rows-offset-long", CROSS_ENTROPY, (23, 9000), BF16, "offset", ignore_index=5)
case("rows-offset-long-triplet", TRIPLET, (9, 9000), F16, "offset", wave=32)
case("rows-offset-tiny", CROSS_ENTROPY, (701, 16), BF16, "offset", methods=(VALUE,))
case("rows-odd-long", CROSS_ENTROPY, (9, 10_007), reduction="sum", **SMOOTH, wave=32)
case("rows-odd-margin", MULTI_MARGIN, (21, 333), F64, labels=Random(dtype=np.uint16))
case(
    "rows-odd-triplet", TRIPLET, (21, 301), positive=Random(layout="offset"), p=0.5, wrt="negative"
)
case("rows-odd-sub-wave", MULTI_MARGIN, (130, 131), F32, "ragged", reduction="none", wave=32)
case("rows-odd-few-lanes", CROSS_ENTROPY, (300, 259), BF16, **EITHER)
case("rows-odd-block-triplet", TRIPLET, (9, 1501), F16, wave=64)
case("rows-odd-block", CROSS_ENTROPY, (9, 5001), BF16, wave=64)
case(
    "rows-repeated-axis",
    TRIPLET,
    (64, 9),
    F32,
    "fortran",
    axis=0,
    negative=Random(layout="fortran repeated"),
    wrt="anchor",
)
case("rows-stepped", CROSS_ENTROPY, (13, 500), F32, "stepped reversed")
case(
    "rows-misaligned",
    CROSS_ENTROPY,
    (21, 200),
    F32,
    "misaligned",
    labels=Random(layout="misaligned"),
)
case(
    "rows-mixed-dtypes",
    TRIPLET,
    (21, 128),
    F16,
    positive=Random(dtype=BF16),
    negative=Random(dtype=F32),
)
case(
    "rows-short-odd", CROSS_ENTROPY, (1500, 5), BF16, labels=Random(dtype=np.uint8), reduction="sum"
)
case("rows-short-odd-margin", MULTI_MARGIN, (1500, 19), **EITHER)
case("rows-short-odd-triplet", TRIPLET, (700, 3), p=INF, swap=True, eps=0.25)
case("rows-short-gaps", CROSS_ENTROPY, (1500, 5), BF16, "ragged offset", **EITHER)
case("rows-one-feature", TRIPLET, (5000, 1), F16, p=3, swap=True, **EITHER)
case("rows-two-classes", CROSS_ENTROPY, (700, 2), labels=Random(dtype=bool), sample_weight=Random())
case(
    "rows-strided-axis",
    CROSS_ENTROPY,
    (2, 19, 24, 12),
    F16,
    axis=1,
    ignore_index=3,
    weight=Random(),
    reduction="mean",
)
case("rows-strided-margin", MULTI_MARGIN, (301, 50), F32, "fortran", p=2)
case(
    "rows-strided-long",
    CROSS_ENTROPY,
    (3000, 37),
    axis=0,
    grad_output=Random(),
    methods=(BACKWARD,),
)
case("rows-strided-triplet", TRIPLET, (40, 130), BF16, axis=0, reduction="sum")
case("rows-across", CROSS_ENTROPY, (2, 391, 80), BF16, axis=1, ignore_index=3, wave=64, **SMOOTH)
case("rows-across-void", CROSS_ENTROPY, (391, 80), axis=0, labels=np.arange(80) * 4, ignore_index=8)
case("rows-across-broadcast", TRIPLET, (150, 72), axis=0, negative=Random((150, 1)), device=WIDE)
case("rows-across-one-block", CROSS_ENTROPY, (501, 15), axis=0, reduction="mean")
case("rows-across-narrow", MULTI_MARGIN, (40, 50, 4), F16, "padded", axis=1, wave=32)
case("rows-across-split", CROSS_ENTROPY, (9001, 8), axis=0, wave=32)
case("rows-across-split-wide", CROSS_ENTROPY, (9001, 6), F16, axis=0, device=WIDE, wave=64)
case("rows-across-again", TRIPLET, (1700, 200), F32, axis=0, swap=True, wave=64)
case("rows-across-again-hessian", CROSS_ENTROPY, (3, 450, 77), axis=1, methods=(VALUE, HESSIAN))
case(
    "rows-across-again-weighted",
    CROSS_ENTROPY,
    (3001, 19),
    BF16,
    axis=0,
    reduction="mean",
    **SMOOTH,
)
case("rows-across-again-broadcast", TRIPLET, (400, 61), axis=0, negative=Random((400, 1)))
case(
    "rows-across-odd", CROSS_ENTROPY, (3, 451, 77), BF16, axis=1, ignore_index=3, wave=32, **EITHER
)
case(
    "rows-in-registers-one-feature", TRIPLET, (9000, 1), F16, reduction="none", grad_output=Random()
)
case(
    "rows-in-registers-odd",
    MULTI_MARGIN,
    (1501, 7),
    BF16,
    reduction="none",
    weight=Random(),
    wave=32,
)
case("rows-in-registers-vectors", CROSS_ENTROPY, (701, 24), BF16, ignore_index=3, wave=64, **SMOOTH)
case("rows-in-registers-offset", CROSS_ENTROPY, (3001, 3), F32, "offset", methods=(HESSIAN,))
case(
    "rows-in-registers-mixed",
    TRIPLET,
    (3001, 3),
    F16,
    anchor=FORTRAN,
    negative=Random((1, 3)),
    swap=True,
)
case("rows-in-registers-mixed-vectors", TRIPLET, (1003, 16), BF16, positive=FORTRAN, wave=64)
case(
    "rows-in-registers-pairs", MULTI_MARGIN, (501, 3, 6), F64, axis=1, methods=(VALUE,), device=WIDE
)
case(
    "rows-small-maps", CROSS_ENTROPY, (35, 19, 14), BF16, axis=1, ignore_index=3, wave=32, **EITHER
)
case("rows-mixed-orders", TRIPLET, (24, 40, 19), axis=1, positive=FORTRAN, reduction="mean")
case("rows-tiles-repeated", TRIPLET, (701, 101), BF16, negative=Random((1, 101)), methods=(VALUE,))
case("rows-tiles-apart", CROSS_ENTROPY, (3, 70, 104), F16, "padded", axis=1, reduction="none")
case("rows-mixed-streamed", TRIPLET, (250, 700), anchor=FORTRAN, wave=32)
case(
    "rows-mixed-streamed-wide",
    TRIPLET,
    (130, 656),
    negative=FORTRAN,
    device=WIDE,
    wave=64,
)
case("rows-mixed-reread", TRIPLET, (70, 127), F64, anchor=FORTRAN, device=CRAMPED, wave=32)
case(
    "rows-mixed-reread-labels",
    CROSS_ENTROPY,
    (70, 127),
    F64,
    "fortran",
    out=np.zeros((70, 127)),
    methods=(BACKWARD,),
    device=CRAMPED,
    wave=64,
)
case("rows-mixed-split", TRIPLET, (19, 3001), BF16, anchor=FORTRAN, wave=32)
case(
    "rows-mixed-split-labels",
    CROSS_ENTROPY,
    (19, 3001),
    F32,
    "fortran",
    out=np.zeros((19, 3001), F32),
    methods=(BACKWARD,),
    wave=64,
    **SMOOTH,
)
case("rows-channels-last", CROSS_ENTROPY, (3, 24, 6, 5), F32, "channels-last", axis=1)
case("rows-mixed-low-tiles", TRIPLET, (230, 356), negative=FORTRAN, wave=64)
case("rows-mixed-layouts", TRIPLET, (130, 70), positive=FORTRAN)
case("rows-split", CROSS_ENTROPY, (1, 100_000), **EITHER, reduction="mean", **SMOOTH)
case(
    "rows-split-margin",
    MULTI_MARGIN,
    (2, 100_003),
    BF16,
    device=SMALL | {"multiprocessors": 8},
    wave=32,
)
case("rows-split-triplet", TRIPLET, (1, 60_000), p=1.5, margin=1e4)
case("rows-clustered", CROSS_ENTROPY, (25, 66_003), BF16, device=CLUSTERS, ignore_index=1)
case("rows-clustered-few", MULTI_MARGIN, (2, 40_000), device=CLUSTERS, methods=(BACKWARD,))
case(
    "rows-clustered-mean",
    CROSS_ENTROPY,
    (5, 110_000),
    reduction="mean",
    device=CLUSTERS | {"narrow_limit": 16},
    **SMOOTH,
)
case("rows-clustered-triplet", TRIPLET, (12, 9001), F64, margin=1e4, swap=True, device=CLUSTERS)
case("rows-two-passes", CROSS_ENTROPY, (2500, 224), axis=0, reduction="mean", ignore_index=0)
case("rows-skewed-runs", CROSS_ENTROPY, (2, 70, 301), BF16, axis=1)
case(
    "rows-split-many",
    CROSS_ENTROPY,
    (66, 16_400),
    BF16,
    reduction="sum",
    methods=(VALUE,),
    device=TINY_BLOCKS,
    wave=32,
)
case(
    "rows-split-many-odd",
    CROSS_ENTROPY,
    (66, 8195),
    reduction="mean",
    ignore_index=0,
    methods=(VALUE,),
    device=TINY_BLOCKS,
    wave=64,
)
case(
    "rows-weighted-mean",
    CROSS_ENTROPY,
    (30_000, 4),
    reduction="mean",
    weight=Random(),
    ignore_index=0,
    methods=(VALUE, BACKWARD),
)
case(
    "rows-mean-own-divisor",
    CROSS_ENTROPY,
    (50, 16),
    reduction="mean",
    ignore_index=2,
    divisor=Random(dtype=np.int64),
)
case(
    "rows-weighted-mean-wide",
    CROSS_ENTROPY,
    (9000, 2),
    F16,
    reduction="mean",
    weight=Random(),
    device=WIDE,
    wave=64,
)
case(
    "rows-uploads",
    MULTI_MARGIN,
    (50, 16),
    labels=Random(on_host=True),
    weight=Random(dtype=F64, on_host=True),
)
case("rows-unread-short", NLL, (3, 5, 900), axis=1, reduction="mean", ignore_index=1, **EITHER)
case("rows-unread-tile", NLL, (3, 70, 90), BF16, axis=1, reduction="mean", weight=Random())
case("rows-unread-long", NLL, (9, 3001), F16, reduction="none", ignore_index=1, **EITHER)
case("rows-wide", CROSS_ENTROPY, (21, 1000), F16, reduction="mean", ignore_index=1, device=WIDE)
case("rows-wide-long", MULTI_MARGIN, (9, 10_001), device=WIDE)
case("rows-wide-tile", CROSS_ENTROPY, (3, 7, 90), axis=1, device=WIDE)
case("rows-wide-split", TRIPLET, (1, 60_000), margin=1e4, device=WIDE)
case("rows-hessian", CROSS_ENTROPY, (30, 100), F64, methods=(HESSIAN,), ignore_index=0, **SMOOTH)
case("rows-hessian-tile", CROSS_ENTROPY, (500, 3), sample_weight=Random(), methods=(HESSIAN,))


def probes(name, shape, *array, **arguments):
    """One layout, with all that the contract offers a row loss."""
    labelled = {"weight": Random(), "ignore_index": 1, "reduction": "mean", "wrt": BOTH}
    paired = {"grad_output": (Random(), Random()), "sample_weight": Random()}
    if other := arguments.pop("other", None):
        labelled["targets"] = paired["second"] = other
    case(f"probe-labelled-{name}", LABELLED_PROBE, shape, *array, **labelled | arguments)
    case(f"probe-paired-{name}", PAIRED_PROBE, shape, *array, **paired | arguments)


probes("short", (3001, 3))
probes("peeled", (70, 333), BF16)
probes("split", (1, 60_001))
probes("tiled", (130, 70), F32, other=FORTRAN)
probes("streamed", (19, 3001), F32, other=FORTRAN)
probes("across", (3, 900, 20), axis=1)
probes("planes", (3, 901, 21), axis=1)
probes("broadcast", (300, 32), other=Random((1, 32)))
probes("folded", (40, 3, 5), F64, axis=1, other=Random((1, 3, 5)))
probes("clustered", (3, 40_000), device=CLUSTERS)

# Scatter: the gradient of indexing.
s_ = np.s_
ADD = {"accumulate": True, "out": Random()}
getitem("slices", (20, 30, 8), s_[2:17:3, ::-2])
getitem("integers", (6, 7, 33), s_[-2, None, ..., 5], BF16)
getitem("everything", (301,), s_[...], F64, out=Random(layout="reversed"))
getitem("flipped", (20, 30, 8), s_[:, ::-1])
getitem("odd-length", (9003,), s_[3:90], BF16, out=Random(layout="offset"))
getitem("odd-length-added", (1003,), s_[2:997], F16, "twice-offset", **ADD)
getitem("pad-whole-packs", (3, 9, 40), s_[1:, 7:1:-1, 8:-16], BF16, out=Random(), wave=32)
getitem("pad-merged", (5, 12, 33), s_[None, :, 1:], F16, "offset", out=Random(dtype=F32), wave=64)
getitem("pad-steps", (21, 40), s_[::3, 38:4:-3], out=Random())
getitem("pad-turned", (41, 30), s_[1:, :-1], out=Random(layout="fortran reversed"), device=WIDE)
getitem("scalar", (), ())
getitem("slices-accumulate", (20, 30), s_[1::2, 3:], F16, "fortran", **ADD)
getitem("slices-broadcast", (20, 30), s_[:, 4:20], grad_shape=(16,))
getitem("slices-transposed", (3, 141, 70), s_[:, ::-2, 1:], BF16, "fortran")
getitem("slices-transposed-short", (2000, 9), s_[1:], F64, "fortran")
getitem("slices-transposed-wide", (3, 141, 70), s_[:, ::-1], F32, "fortran", device=WIDE)
getitem("slices-wide", (20, 30), s_[::3, 1:], device=WIDE)
for dtype in FLOATS:
    getitem(f"small-{dtype}", (50, 24), indices(50, 90), dtype, device={})
    getitem(f"large-{dtype}", (3000, 24), indices(3000, 7000), dtype, device=UNBUCKETED)
getitem("list", (5, 24), [0, 4, -1, 0], wave=32)
getitem("uploaded", (50, 24), OnHost(indices(50, 90, np.int16, low=-50)))
getitem("no-indices", (50, 24), indices(50, 0), wave=32)
getitem("empty-rows", (50, 0), indices(50, 90), wave=64)
getitem("middle-axis", (4, 30, 9), s_[:, indices(30, 50, np.int32, low=-30), 1::2], F16)
getitem("last-axis", (33, 40), s_[..., indices(40, (5, 6), np.uint8, "fortran")])
getitem("pairs", (12, 13), (indices(12, (40, 1)), indices(13, 9, np.int8, low=-13)), F64)
getitem("separated", (5, 6, 7, 8), s_[indices(5, 20), :, indices(7, 20, np.uint64), ::-1])
getitem("integer-and-array", (5, 6, 7), s_[2, :, indices(7, 20)])
getitem(
    "small-accumulate",
    (50, 24),
    indices(25, 90),
    BF16,
    accumulate=True,
    out=Random(dtype=F32, layout="stepped"),
)
getitem(
    "small-misaligned",
    (50, 6),
    indices(50, 90, layout="misaligned"),
    F32,
    "misaligned",
    out=Random(layout="misaligned"),
)
getitem("small-wide", (50, 24), indices(50, 90), device=WIDE)
getitem("integer-gradient", (50, 3), indices(50, 90), np.int32)
getitem("few-of-many", (40_000, 8), indices(40_000, 500), wave=32)
getitem("few-of-many-wide", (40_000, 3), indices(40, 500), F16, device=WIDE, wave=64)
getitem(
    "few-of-many-reversed",
    (40_001, 3),
    indices(40_001, 99),
    F16,
    out=Random(layout="offset reversed"),
)
getitem("hot-chunks", (40, 64), indices(40, 7000), F64, device=TINY_BLOCKS, wave=32)
getitem("hot-chunks-wide", (3, 128), indices(2, 4200), device=WIDE | TINY_BLOCKS, wave=64, **ADD)
getitem("hot-beyond-a-block", (3, 32), indices(8, 70_000) // 7, device=TINY_BLOCKS, wave=32)
getitem("large-scalars", (70_000,), indices(70_000, 9000, np.int32, low=-70_000))
getitem(
    "large-scalars-wide",
    (500, 600),
    (indices(500, (90, 1)), indices(600, 80)),
    F64,
    "fortran",
    device=WIDE,
)
getitem("large-scalars-bytes", (70_000,), indices(70_000, 13_000), np.int8, "reversed")
getitem("large-hot", (8,), indices(2, 40_000), F16)
getitem("large-hot-rows", (3000, 16), indices(3, 9000), BF16, device=UNBUCKETED, **ADD)
getitem(
    "large-odd-rows",
    (2, 3000, 3),
    s_[:, indices(3000, 7000, layout="stepped")],
    F32,
    "reversed",
    device=UNBUCKETED,
)
getitem(
    "large-pairs",
    (300, 300),
    (indices(300, 7000), indices(300, 7000, np.uint16, seed=3)),
    grad_shape=(),
)
getitem("large-wide", (3000, 4), indices(3000, 7000), device=WIDE)
getitem("large-sparse", (5601, 33), indices(5601, 4500, low=40), BF16)
getitem("large-sparse-hot", (5602, 50), indices(74, 4500) ** 2, wave=64)
getitem("large-misaligned-rows", (3000, 255), indices(3000, 4500), F16, "offset", wave=32)
getitem("large-sparse-wide-rows", (240, 9000), indices(30, 120, low=-30) * 7, wave=32)
getitem("buckets", (3000, 16), indices(3000, 7000), wave=32)
getitem("buckets-hot", (5001, 32), indices(17, 20_000) ** 3, BF16, wave=64)
getitem("buckets-one-key", (1100, 10), indices(1100, 40_000, low=1099), F64, wave=32)
getitem("buckets-in-order", (4096, 11), np.sort(indices(4096, 8192)), F16, "reversed", wave=64)
getitem("buckets-odd-rows", (3001, 33), indices(7, 12_000) ** 4, F16, out=Random(layout="offset"))
getitem("buckets-strips", (1100, 128), indices(5, 25_000) ** 4, F64, wave=32)
getitem("buckets-widening", (2000, 24), indices(6, 13_000) ** 4, BF16, out=Random(dtype=F32))
getitem("buckets-accumulate", (2000, 16), indices(6, 13_000) ** 4, BF16, wave=64, **ADD)
getitem(
    "buckets-of-pairs",
    (50, 2, 61, 16),
    s_[indices(3, (130, 1)) ** 3, :, indices(61, 100, np.int8, low=-61), ::2],
    np.int16,
)
getitem("buckets-many-tiles", (60_000,), indices(244, 200_000) ** 2, device=TINY_BLOCKS, wave=64)
getitem("many-tiles", (1_200_000,), indices(1_200_000, 70_000), wave=32)
getitem("three-passes", (70_000,), indices(70_000, 140_000), F16, device=TINY_BLOCKS, wave=64)
getitem("many-tiles-wide", (600,), indices(600, 40_000), device=WIDE)
getitem("crosswise-few", (300, 3001), s_[:, indices(3001, 50)], F16)
getitem("crosswise", (3000, 3), indices(3000, 7000), F32, "fortran")
getitem("transposed", (7000, 9), indices(7000, 7000), F32, "fortran", wave=32)
getitem("transposed-two-axes", (3000, 77), indices(3000, (70, 61)), BF16, "fortran", wave=64)
getitem("across", (19, 3001), s_[:, indices(55, 2000) ** 2], wave=32)
getitem("across-accumulate", (3, 7, 3001), s_[:, ::2, indices(3001, 2000)], BF16, wave=64, **ADD)
getitem("across-wide", (9, 2, 3001), s_[:, 1, indices(20, 2000)], F64, device=WIDE, wave=64)
getitem("across-many-hot", (700, 130), s_[:, indices(8, 500) ** 2], wave=32)
getitem("across-many-strips", (700, 130), s_[:, indices(130, 90)], F16, wave=64)
getitem("across-key-pairs", (19, 3000), s_[:, indices(55, 2002) ** 2], F16, wave=64)
getitem("across-sparse", (25, 6000), s_[:, indices(30, 1000) ** 2 * 7], BF16, wave=32)
getitem("across-of-pairs", (12, 50, 60), s_[:, indices(50, 3000), indices(60, 3000)], np.int8)
getitem("across-long", (5, 2001), s_[:, indices(3, 9001) ** 6], F32, "offset", wave=32)
getitem("across-unstaged", (19, 3001), s_[:, indices(20, 700) ** 2], F32, "fortran")
getitem("table", (700,), indices(700, 40_000), wave=32)
getitem("table-full", (4000,), np.sort(indices(4000, 40_000, np.int32)), BF16, wave=64, **ADD)
getitem("table-of-pairs", (2, 9, 11, 3), s_[1, indices(9, (130, 1)), indices(11, 110)], F64)
getitem("dealt", (9000,), indices(9000, 40_000), wave=32)
getitem("dealt-hot", (5001, 3), indices(17, 40_000) ** 3, F16, wave=64, **ADD)
getitem("dealt-in-order", (3, 4096), s_[1:, np.sort(indices(64, 20_000) ** 2)], F64, "reversed")
getitem("dealt-windows", (5000, 4), indices(5000, 140_000), F32, device=ONE_WAVE, wave=64)
getitem("atomic", (3000, 8), indices(3000, 7000), deterministic=False)
getitem("atomic-many-cells", (40_000,), indices(200, 40_000) ** 2, deterministic=False)
getitem(
    "atomic-vectors",
    (3000, 8),
    indices(55, 7000) ** 2,
    deterministic=False,
    device=VECTOR_ATOMICS,
    **ADD,
)
getitem(
    "atomic-pairs", (3000, 6), indices(3000, 7000), BF16, deterministic=False, device=VECTOR_ATOMICS
)
getitem("atomic-spread", (900_000,), indices(900_000, 30_000), deterministic=False)
getitem("atomic-float64", (9000,), indices(30, 7000), F64, deterministic=False, **ADD)
getitem("atomic-float16", (3000, 8), indices(30, 7000), F16, deterministic=False)
getitem(
    "atomic-wide",
    (3000, 3),
    indices(3000, 7000),
    BF16,
    deterministic=False,
    out=Random(dtype=F32),
    device=WIDE,
)
getitem("mask", (40, 30), mask((40, 30), "fortran"))
getitem("mask-of-rows", (4200, 8), mask(4200), BF16, **ADD)
getitem("mask-large-accumulate", (20_000, 3), mask(20_000), BF16, **ADD)
getitem("mask-large", (300, 71), mask((300, 71)), wave=32)
getitem("mask-large-wide", (2, 20_000, 4), s_[1, mask(20_000)], F16, device=WIDE, wave=64)
getitem("mask-crosswise", (5, 20_000), s_[:, mask(20_000)], F16)
getitem("mask-and-array", (6, 40, 7), s_[indices(6, (3, 1)), mask(40)])
getitem("mask-wide", (5, 9, 3), mask((5, 9), "reversed"), F64, device=WIDE)
getitem("mask-uploaded", (4, 40), s_[:, OnHost(mask(40))])

"""The named lists of cases."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from asv_bench.cases import OPERATORS, Case

ADD = "add 1000 f32 c none fwd"

JOBS = {
    "A language model's loss, 8192 tokens of 50,257 words": "ce 8192x50257 bf16 c mean both",
    "A language model's loss, 8192 tokens of 131,072 words": "ce 8192x131072 bf16 c mean both",
    "Log-probabilities and entropies of 4096 tokens": "logprob 4096x151936 bf16 c none both",
    "Distillation by KL, 2048 tokens of 151,936 words": "kl 2048x151936 bf16 c mean both",
    "The same by Jensen-Shannon": "js 2048x151936 bf16 c mean both",
    "Mixup over 21,843 classes": "softce 4096x21843 bf16 c mean both",
    "A table of 4 million rows and 10 classes": "ce 4000000x10 f32 c mean both",
    "Focal loss of 25 million scores": "focal 25x1000x1000 bf16 c sum both",
    "A detector's classes, 1.9 million anchors": "sparsefocal 16x120087x80 bf16 c sum both",
    "Generalized IoU of 2 million boxes": "giou 2097152x4 f32 c mean both",
    "Dice of 8 street scenes with 19 classes": "dice 8x19x512x1024 bf16 c mean both axis=1",
    "Squared error of 64 latent images": "mse 64x4x256x256 bf16 c mean both",
    "Huber's loss of 17 million values": "huber 16777216 f32 c mean both",
    "CTC of 32 utterances with 1024 word pieces": "ctc 500x32x1024 f32 c mean both labels=100",
    "CTC of 16 long utterances with 32 letters": "ctc 800x16x32 f32 c mean both labels=250",
    "A hinge loss over 1000 classes": "margin 65536x1000 bf16 c mean both",
    "Triplets of 512 features": "triplet 65536x512 bf16 c mean both",
    "The gradient of a table of word vectors": "getitem 50257x768 bf16 zipf 65536 bwd",
    "The gradient of a recommender's table": "getitem 1000000x64 f32 c 2000000 bwd",
    "A weighted histogram with 4 million bins": "getitem 4000000 f32 c 8000000 bwd",
    "A small batch of 80 classes": "ce 237x80 f16 c none both",
    "A small batch for focal loss": "focal 25x300 f32 c sum both",
    "Complete IoU of 4096 boxes": "ciou 4096x4 f32 c mean both",
    "A small table's gradient": "getitem 149x128 f16 c 1490 bwd",
}
"""What people run, under the names that the manual shows. Losses give value and gradient."""

_SMALL_LOSSES = """
    focal 25x300 f32 c sum
    focal 100x20x20x20 f16 c mean
    ce 237x80 f16 c none
    ce 2000x3000 f32 c none
    ce 8x262144 bf16 c mean
    triplet 65536x1 f16 c sum
    triplet 837x80 f32 c none
    triplet 800x4077 f16 m sum
    margin 1346789x5 f16 c none
"""
_LARGE_LOSSES = """
    focal 25x1000x1000 f32 c none
    focal 25x1000x1000 bf16 c sum
    focal 25x1000x1000 f16 t sum
    ce 4000000x10 f32 c mean
    ce 8192x50257 bf16 c mean
    ce 8192x131072 bf16 c mean
    triplet 65536x512 bf16 c mean
    margin 1974532x24 f32 c mean
    margin 1974532x24 f32 s mean
    margin 1974532x24 f32 t mean
    margin 65536x1000 bf16 c mean
"""
_GETITEMS = """
    getitem 3234x4 f16 c 16
    getitem 8 bf16 c 2008
    getitem 149x128 f16 c 1490
    getitem 8741x4 f32 c 8741
    getitem 50257x768 bf16 zipf 65536
    getitem 1000000x64 f32 c 2000000
"""
_LOSS_OPTIONS = """
    focal 25x1000x1000 bf16 c sum gamma=1.5
    focal 25x1000x1000 f32 c sum gamma=1.5
    focal 25x1000x1000 bf16 c sum gamma=0
    focal 25x1000x1000 bf16 c sum targets=soft
    focal 25x1000x1000 f32 c sum targets=soft
    focal 25x1000x1000 bf16 c sum targets=bool
    focal 25x1000x1000 bf16 c sum sample_weight
    focal 25x1000x1000 bf16 o sum
    focal 25x1000x1000 f32 o none
    focal 25000x1000 f32 s sum
    focal 5000x5000 f32 m sum
    focal 5001x4999 bf16 m sum
    focal 25x1000x1000 f64 c sum
    bce 25x1000x1000 bf16 c mean
    bce 25x1000x1000 f32 c none
    bce 25000x1022 bf16 s mean
    bce 500000x91 bf16 c mean pos_weight
    ce 4096x32000 bf16 c mean weight
    ce 4096x32000 bf16 c mean ignore_index=0
    ce 4096x32000 bf16 c mean label_smoothing=0.1
    ce 4096x32000 bf16 c mean weight label_smoothing=0.1
    ce 65536x1000 bf16 c mean weight label_smoothing=0.1
    ce 500000x100 f32 c mean weight label_smoothing=0.1
    ce 4096x32000 bf16 c mean sample_weight
    ce 4096x32000 bf16 o mean
    ce 4000000x10 f32 c mean weight ignore_index=0
    ce 4000000x10 f32 c mean label_smoothing=0.1
    ce 4000000x10 f32 o mean
    ce 4000000x16 bf16 o mean
    ce 65536x1000 f32 t mean
    ce 16x21x512x512 bf16 c mean axis=1 ignore_index=0
    ce 4x3x128x128x128 bf16 c mean axis=1
    ce 8x150x256x256 f32 c mean axis=1
    ce 8x150x257x257 f32 c mean axis=1
    ce 16x4096x1024 f32 c mean axis=1
    ce 64x1000x777 bf16 c mean axis=1
    ce 270x100x4632 bf16 c mean axis=1
    ce 200000x21x25 bf16 c mean axis=1
    ce 4509x21x528 bf16 c mean axis=1
    ce 4096x32000 bf16 t mean
    ce 32768x1000 f64 c mean
    ce 3000000x10 f64 c mean
    margin 65536x1000 bf16 c mean p=2
    margin 65536x1000 bf16 c mean weight
    margin 65536x1000 bf16 o mean
    margin 1974532x24 f32 c mean p=2 weight sample_weight
    margin 1974532x24 f32 o mean
    margin 8192x10000 bf16 t mean
    margin 64x100x8192 f32 c mean axis=1
    triplet 65536x512 bf16 c mean swap
    triplet 65536x512 bf16 c mean p=1
    triplet 65536x512 bf16 c mean p=3
    triplet 65536x512 bf16 c mean p=1.5
    triplet 65536x512 f32 c mean p=1.5
    triplet 65536x512 bf16 c mean p=inf
    triplet 65536x512 bf16 c mean sample_weight
    triplet 65536x512 bf16 o mean
    triplet 65536x512 bf16 t mean
    triplet 65536x512 bf16 m mean
    triplet 65536x512 f32 m mean
    triplet 32768x1024 f32 m mean
    triplet 2000000x16 bf16 m mean
    triplet 64x128x4096 f32 c mean axis=1
    triplet 4096x24x512 bf16 c mean broadcast=1
    triplet 4096x24x768 bf16 c mean broadcast=2
    triplet 4096x24x512 f32 c mean broadcast=2
"""
_CATALOGUE = """
    softfocal 65536x1000 bf16 c mean
    nll 65536x1000 f32 c mean
    softce 65536x1000 f32 c mean
    kl 65536x1000 bf16 c mean
    kl 4096x50257 bf16 c mean
    js 8192x32000 bf16 c mean
    ce 8192x32000 bf16 c mean softcap=30.0 z_loss=0.0001
    sparsefocal 8x80x200x336 f32 c sum axis=1
    sparsefocal 2000000x91 bf16 c sum
    ciou 2097152x4 f32 c mean
    dice 2x4x128x128x128 f32 c mean axis=1
    dice 8x150x256x256 bf16 c mean axis=1
    dice 8x512x512x21 bf16 c mean axis=-1
    ctc 200x64x5000 bf16 c mean labels=40
    mse 25x300 f32 c mean
    kl 237x80 f32 c mean
    dice 2x4x32x32 f32 c mean axis=1
"""
_VARIETY = """
    ce 16384x32064 bf16 c mean ignore_index=0
    ce 2048x256000 bf16 c mean softcap=30.0
    ce 4096x49152 f32 c mean softcap=50.0 z_loss=0.0001
    ce 8x32000x511 bf16 c mean axis=1
    ce 32x1024x1023 f32 c mean axis=1
    ce 8191x5003 f32 t mean
    ce 12000x10001 f16 c sum label_smoothing=0.1
    ce 8x19x769x769 bf16 c mean axis=1 ignore_index=0
    ce 4x171x320x320 f16 c mean axis=1 weight
    ce 2449029x47 f32 c mean
    ce 581012x54 f64 c mean
    softce 16384x1000 bf16 c mean
    softce 16x17x64x3072 f32 c mean
    softfocal 8x21x512x512 bf16 c mean axis=1
    softfocal 32768x1203 f32 c mean
    nll 8192x33278 bf16 c mean
    nll 16x21x384x384 f32 c mean axis=1
    logprob 8192x128256 bf16 c none temperature=0.7
    kl 4096x128256 bf16 c mean temperature=2.0
    kl 4096x32000 bf16 c mean reverse
    kl 32768x1000 f32 c mean
    kl 8x19x512x512 bf16 c mean axis=1
    js 4096x50257 bf16 c mean beta=0.1
    js 32768x1000 f32 c mean
    kldiv 8192x8000 f32 c mean
    margin 262144x100 f32 c mean p=2
    multilabel 32768x1000 f32 c mean labels=3
    multilabel 262144x80 f32 c mean labels=3
    multilabel 4096x8922 bf16 c mean labels=15
    triplet 131072x128 f32 c mean swap
    cosine 65536x768 bf16 c mean
    dice 8x21x512x512 bf16 c mean axis=1
    dice 16x384x384x19 bf16 c mean axis=-1
    dice 4x96x96x96x14 f32 c mean axis=-1
    dice 2x105x96x96x96 bf16 c mean axis=1
    dice 4x14x96x96x96 f16 c mean axis=1 squared
    dice 4x4x128x128x128 bf16 c mean axis=1
    dice 32x1x1024x1024 bf16 c mean axis=1 activation=sigmoid targets=binary
    dice 4x3x128x128x128 f32 c mean axis=1 activation=sigmoid targets=bool
    sparsefocal 65536x1203 bf16 c sum
    sparsefocal 16x80x100x152 bf16 c sum axis=1
    focal 64x100x64x64 f16 c mean gamma=1.5
    bce 8192x9605 bf16 c mean pos_weight
    logloss 32x3x512x512 f32 c mean
    iou 4000000x4 f32 c sum
    giou 3000000x4 f32 c sum box_format=cxcywh
    diou 3000000x4 f32 c mean
    ciou 3000000x4 f32 c none
    ciou 4000000x4 f16 c mean
    mse 32x16x13x60x90 bf16 c mean
    l1 16x3x1024x1024 f16 c mean
    smoothl1 4000000x4 f32 c sum sample_weight
    huber 4096x4097 f32 m mean
    logcosh 256x80x1000 f32 c mean
    quantile 4000000x9 f32 c mean quantile=0.9
    poisson 1024x20000 f32 c mean
    tweedie 20000000 f32 c mean
    tweedie 10000000 f64 c mean sample_weight
    gaussian 64x3x256x256 f32 c mean
    softmargin 30000000 bf16 c mean
    hinge 20000000 f32 c mean
    embedding 4096x4096 f32 c mean
    ranking 16000000 f32 c mean
    ctc 400x64x500 f32 c mean labels=60
"""
_NARROW_GETITEMS = """
    getitem 4000000 f32 c 8000000
    getitem 4000000 f32 c 8000000 deterministic=False
    getitem 4000000 f32 zipf 8000000
    getitem 1000 f32 c 20000000
    getitem 500000x2 f32 c 16000000
    getitem 500000x2 f32 c 16000000 deterministic=False
    getitem 1500000x3 f32 c 9000000
    getitem 1500000x3 f32 c 9000000 deterministic=False
    getitem 1000000x4 f32 c 4000000
    getitem 1000000x4 f32 c 4000000 deterministic=False
    getitem 1000000x4 f32 zipf 4000000
    getitem 1000000x4 f32 zipf 4000000 deterministic=False
"""
_GETITEM_OPTIONS = """
    getitem 50257x768 bf16 c 65536
    getitem 50257x768 bf16 o 65536
    getitem 50257x768 bf16 t 65536
    getitem 400000x300 bf16 zipf 65536
    getitem 64x2048x256 f32 c 2048 along=1
    getitem 4096x8192 f32 c 8192 along=1
    getitem 4096x8192 f32 zipf 8192 along=1
    getitem 4096x8192 bf16 c 8192 along=1
    getitem 500000x100 f32 c 50 along=1
    getitem 2048x10000 f32 c 30000 along=1
    getitem 1024x16384 f32 c 65536 along=1
    getitem 8x512x32000 bf16 c 511 along=1 start=0
    getitem 60000x1024 bf16 c 1023 along=1 start=1
"""

ROW_LENGTHS = (
    *(1, 2, 3, 4, 5, 8, 10, 16, 17, 24, 32, 33, 64, 80, 100, 127, 128, 150, 256, 257, 300, 512),
    *(1000, 1025, 2048, 4096, 4099, 8192, 16384, 32000, 50257, 65536, 131072, 262147, 1_000_000),
)
ROW_WIDTHS = (1, 2, 4, 8, 16, 32, 33, 64, 128, 255, 768, 1024, 4096, 16384)
SKEWS = (0.8, 1.2, 2.0)
_SWEEP_ELEMENTS = 64_000_000


def _cases(table: str, *passes: str) -> list[Case]:
    lines = [line.split() for line in table.strip().splitlines()]
    return [Case.parse(" ".join([*w[:5], pass_, *w[5:]])) for w in lines for pass_ in passes]


def jobs() -> list[Case]:
    return list(map(Case.parse, JOBS.values()))


def headline() -> list[Case]:
    return [
        Case.parse(ADD),
        *_cases(_SMALL_LOSSES, "fwd", "both"),
        *_cases(_LARGE_LOSSES, "fwd", "bwd", "both"),
        *_cases(_GETITEMS, "bwd"),
    ]


def options() -> list[Case]:
    losses = _cases(_LOSS_OPTIONS, "fwd", "both")
    return losses + _cases(_GETITEM_OPTIONS, "bwd") + narrow() + unchecked()


def elementwise() -> list[Case]:
    """Every elementwise loss that takes no labels."""
    return [
        Case(op, (25_000, 1000), dtype, "c", "mean", "both")
        for op, operator in OPERATORS.items()
        if operator.is_elementwise and "labels" not in operator.inputs
        for dtype in ("bf16", "f32")
    ]


def catalogue() -> list[Case]:
    """The other losses, in shapes beside those of `jobs`."""
    return _cases(_CATALOGUE, "both")


def variety() -> list[Case]:
    """Every loss in a job that a real program has, with its layout and options."""
    return _cases(_VARIETY, "both")


def unchecked() -> list[Case]:
    """The headline's getitem cases again, without the default check of their indices."""
    return [Case.parse(f"{case} check=False") for case in _cases(_GETITEMS, "bwd")]


def narrow() -> list[Case]:
    """Getitem with rows so narrow that float atomics compete with the deterministic sums."""
    return _cases(_NARROW_GETITEMS, "bwd")


def rows() -> list[Case]:
    """Each row operator over every row length, at constant total size."""
    return [
        Case(op, (_SWEEP_ELEMENTS // length, length), dtype, "c", "mean", pass_)
        for op in ("ce", "margin", "triplet")
        for dtype in ("bf16", "f32")
        for pass_ in ("fwd", "both")
        for length in ROW_LENGTHS
    ]


def scatter() -> list[Case]:
    """Getitem over row width and skew, with two indices for each row of the result."""
    cases = []
    for dtype in ("bf16", "f32"):
        for indices in ("c {} bwd", *(f"zipf {{}} bwd skew={skew}" for skew in SKEWS)):
            for width in ROW_WIDTHS:
                # An index weighs as much as four 16-bit elements, which keeps the floor level.
                count = _SWEEP_ELEMENTS // (width + 4)
                name = f"getitem {count // 2}x{width} {dtype} {indices.format(count)}"
                cases.append(Case.parse(name))
    return cases


def cpu() -> list[Case]:
    """Sizes for the NumPy path: one that fits in the cache and several that do not."""
    losses = """
        focal 25x300 f32 c sum
        focal 2000x1000 f32 c sum
        focal 2000x1000 f64 c none
        ce 237x80 f32 c none
        ce 200000x10 f32 c mean
        ce 2000x1000 f32 c mean
        ce 40x50257 f64 c mean
        margin 237x80 f32 c mean
        margin 100000x24 f32 c mean
        margin 2000x1000 f32 c mean
        triplet 837x80 f32 c none
        triplet 4096x512 f32 c mean
    """
    getitems = """
        getitem 8741x4 f32 c 8741
        getitem 100000 f32 c 1000000
        getitem 10000x64 f32 c 20000
        getitem 5000x768 f32 zipf 2048
    """
    return _cases(losses, "fwd") + _cases(getitems, "bwd")


SUITES: dict[str, Callable[[], list[Case]]] = {
    suite.__name__: suite
    for suite in (
        jobs,
        headline,
        elementwise,
        catalogue,
        variety,
        options,
        narrow,
        unchecked,
        rows,
        scatter,
        cpu,
    )
}


def select(suites: Iterable[str], match: str = "") -> list[Case]:
    """Return the cases of `suites`, once each, in whose name the regular expression is found."""
    cases = dict.fromkeys(case for suite in suites for case in SUITES[suite]())
    return [case for case in cases if re.search(match, str(case))]

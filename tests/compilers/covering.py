"""Choose a few kernels that between them have every trait of many. Traits come from `Config`."""

import re
from collections.abc import Hashable, Iterable

from cupyloss._plan.launches import Kernel

_FLOATS = ("f16", "bf16", "float", "double")

# These switch code that all skeletons share.
_OF_ALL_LOSSES = (
    "kWantsGradient",
    "kWantsHessian",
    "kOneColumn",
    "kIsFirstSweep",
    "kMasksAll",
    "kPositive",
)


def operands(text: object) -> list[tuple[str, str]]:
    """Return the element type and the access of each operand in `text`; both empty if absent."""
    return re.findall(r"Absent|Operand<(\w+), (\w+)>", str(text))


def covering_sets(
    *candidates: Iterable[Kernel], beside: Iterable[Kernel] = ()
) -> list[list[Kernel]]:
    """Choose from each target's candidates: all its basic traits, and a share of the others.

    The targets take turns, each with the kernel that adds most. Of equals the earliest wins.
    The variants of the kernels `beside` them count as covered.
    """
    uncovered = [
        {k: _variant_traits(k) | {(target, t) for t in _basic_traits(k)} for k in kernels}
        for target, kernels in enumerate(candidates)
    ]
    _strike(frozenset().union(*map(_variant_traits, beside)), uncovered)
    chosen: list[list[Kernel]] = [[] for _ in candidates]
    while any(uncovered):
        for own, kernels in zip(uncovered, chosen, strict=True):
            if own:
                best, traits = max(own.items(), key=lambda item: len(item[1]))
                kernels.append(best)
                _strike(frozenset(traits), uncovered)
    return chosen


def _strike(covered: frozenset[Hashable], uncovered: list[dict[Kernel, set[Hashable]]]) -> None:
    for own in uncovered:
        for traits in own.values():
            traits -= covered
        for spent in [kernel for kernel, traits in own.items() if not traits]:
            del own[spent]


def _basic_traits(kernel: Kernel) -> set[Hashable]:
    """The skeleton, the operator and the element types, which every target must see."""
    types = {element for element, _ in operands(kernel.config)}
    return {kernel.skeleton, *kernel.files, *types.intersection(_FLOATS)}


def _variant_traits(kernel: Kernel) -> set[Hashable]:
    """Each variant of the skeleton, and each pass and dtype of the operator."""
    operator, config = kernel.files[-1], dict(kernel.config)
    traits = {kernel.name, (operator, config.get("kDifferentiates"))}
    for name, value in config.items():
        if arrays := operands(value):
            for element, access in arrays:
                traits |= {(operator, element) if element in _FLOATS else element, access}
                traits.add((kernel.skeleton, access == "kVector"))
        elif isinstance(value, bool) or name in ("Index", "kPhase"):
            traits.add((name in _OF_ALL_LOSSES or kernel.files[0], name, value))
        elif name in ("kByRows", "kLanes"):
            # Beyond none and one, these only change constants in addresses.
            traits.add((name, min(value, 2)))
        elif name == "InputTypes":
            # They follow from the elements', but for those that a functor can ask about.
            traits.add((config["Op"], "Bool" in value, config["kWantsGradient"]))
        else:
            traits.add((name, value))
    return traits

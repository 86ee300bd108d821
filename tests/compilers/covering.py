"""Choose a few kernels that between them have every trait of many. Traits come from `Config`."""

import re
from collections.abc import Callable, Hashable, Iterable
from zlib import crc32

from cupyloss._source import Kernel

_FLOATS = ("f16", "bf16", "float", "double")


def operands(text: object) -> list[tuple[str, str]]:
    """Return the element type and the access of each operand in `text`; both empty if absent."""
    return re.findall(r"Absent|Operand<(\w+), (\w+)>", str(text))


def covering_set(kernels: Iterable[Kernel], share: int = 0, shares: int = 1) -> list[Kernel]:
    """Cover the basic traits, and one of `shares` parts of the others."""

    def traits(kernel: Kernel) -> set[Hashable]:
        own = {t for t in _variant_traits(kernel) if crc32(repr(t).encode()) % shares == share}
        return own | _basic_traits(kernel)

    return _cover(kernels, traits)


def _basic_traits(kernel: Kernel) -> set[Hashable]:
    """The skeleton, the operator and the element types, which every architecture must see."""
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
            traits.add((kernel.files[0], name, value))
        elif name in ("kByRows", "kLanes"):
            # Beyond none and one, these only change constants in addresses.
            traits.add((name, min(value, 2)))
        elif name == "Pass":
            # Its types follow from the elements', but for those that a functor can ask about.
            traits.add((config["Op"], "Bool" in value, *re.findall("true|false", value)))
        else:
            traits.add((name, value))
    return traits


def _cover(kernels: Iterable[Kernel], traits: Callable[[Kernel], set[Hashable]]) -> list[Kernel]:
    """Choose greedily. Of equally useful kernels the earliest wins."""
    uncovered = {kernel: traits(kernel) for kernel in kernels}
    chosen = []
    while uncovered:
        best = max(uncovered, key=lambda kernel: len(uncovered[kernel]))
        chosen.append(best)
        new = uncovered[best]
        uncovered = {kernel: rest for kernel, old in uncovered.items() if (rest := old - new)}
    return chosen

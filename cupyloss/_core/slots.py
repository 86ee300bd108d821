"""Where each array of a loss has its place. ``kernels_src/core/loss.hip`` has the same numbers.

The fixed slots come first. Then each input with a number for every element has a slot, followed by
one for its gradient. Inputs with a number for each row come next, and last a value and its upstream
gradient for each further result.
"""

LABELS, CLASS_WEIGHT, SAMPLE_WEIGHT, UPSTREAM, DIVISOR, VALUE, HESSIAN, WORKSPACE = range(8)
COLUMN = 8
"""It has no array. Its stride is 1 along the axis of the loss, so its offset counts columns."""
FIRST_INPUT = 9


def gradient_slot(slot: int) -> int:
    """The slot for the gradient of the input in `slot`."""
    return slot + 1

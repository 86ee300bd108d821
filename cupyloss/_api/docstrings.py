"""The documentation that all losses share."""

from __future__ import annotations

from cupyloss._core.spec import Spec

_REDUCTION = """\
reduction : {"none", "sum", "mean"}
    A mean over nothing is NaN, with zero gradient.
"""

_SHARED_PARAMETERS = """\
sample_weight : array or float, optional
    Multiplies each unreduced loss, and broadcasts to that shape. It does not change the
    divisor of the mean. A sample of weight 0 has loss 0 and gradient 0, whatever it holds.
divisor : float or 0-d array, optional
    Divides the result. With ``"mean"`` it replaces the mean's own divisor. An array on the GPU
    is read there, without a wait.
out : array, optional
    Where the result goes. For the methods, it has the structure that they return, with None for
    what is to be allocated. {overlap}
workspace : array of uint8, optional
    Scratch memory of at least ``workspace_size(...)`` bytes, at any alignment and with any
    content. By default it comes from CuPy's pool.
check : bool
    Wait until the GPU has run its queued work, and raise `IndexError` for a label that is out of
    range, or `ValueError` for such a target. Without it, the call returns at once, and that
    sample's loss and gradient are NaN. Arrays on the host are always checked.
dtype : dtype, optional
    The dtype of the loss. float32 gives the unrounded losses of 16-bit inputs, and float64 makes
    all the arithmetic that precise. Each gradient keeps the dtype of its input.
"""

_RETURNS = """
Returns
-------
array
    The unreduced losses in the dtype of the input, or a 0-d sum or mean of at least float32.
    That is an array on the CPU too, so take ``float(loss)`` before `round` or ``json.dumps``.
"""

_GRADIENT_PARAMETERS = """\
grad_output : array or float
    The upstream gradient, which broadcasts to the result of the loss. It is applied before
    rounding, so it also serves as a loss scale.
wrt : str or tuple of str, optional
    The inputs to differentiate by: a name gives one array, and a tuple of names a tuple. By
    default the first input, or all those that a model makes: embeddings, or a layer's inputs.
"""

METHOD_DOCS = {
    "backward": f"""\
Return the gradient of `{{loss}}`, whose arguments follow `grad_output`.

Parameters
----------
{_GRADIENT_PARAMETERS}
Returns
-------
array or tuple of arrays
    Each gradient has the shape, dtype and layout of its input.
""",
    "value_and_grad": f"""\
Return `{{loss}}` and its gradient from one pass over the inputs.

It takes the arguments of the loss, and these. `grad_output` is 1 by default.

Parameters
----------
{_GRADIENT_PARAMETERS}
Returns
-------
loss : array
grad : array or tuple of arrays
""",
    "grad_and_hessian": """\
Return the gradient of the unreduced `{loss}` and the diagonal of its Hessian.

It takes the arguments of the loss except `reduction`, and this one.

Parameters
----------
positive : bool
    Raise the Hessian to a lower bound that is never negative, as Newton steps need. This
    changes nothing for a convex loss. By default the Hessian is exact.

Returns
-------
grad, hessian : array
    With respect to the first input, and in its shape, dtype and layout.
""",
    "hvp": """\
Return the Hessian of `{loss}` by its first input, times `vector`, as Newton-CG needs it.

The arguments of the loss follow `vector`. An unreduced loss counts as summed.

Parameters
----------
vector : array
    It broadcasts to the shape of the first input.

Returns
-------
array
    In the shape, dtype and layout of the first input.
""",
    "workspace_size": """\
Return the bytes of `workspace` that `{loss}` needs for these arguments.

The size serves the loss and all its methods, with any `grad_output` and `out`. Only for a
``linear_`` loss does it depend on `wrt`. It is 0 for NumPy arrays.
""",
    "explain": """\
Show what `{loss}` would run for these arguments, without running or compiling it.

Parameters
----------
method : {{"value", "backward", "value_and_grad", "grad_and_hessian", "hvp"}}
    The call to explain.

Returns
-------
object
    It prints as text and renders as tables in Jupyter. For a formula, it ends with the generated
    source. It is for reading: its wording and attributes may change.
""",
}


def with_shared_parameters(doc: str, spec: Spec) -> str:
    """Continue the Parameters section of `doc`, which its Returns or Examples must follow."""
    has_returns = "\nReturns\n" in doc
    own, heading, rest = doc.partition("\n\nReturns\n" if has_returns else "\n\nExamples\n")
    overlap = "A gradient may overwrite its own input."
    if not spec.works_in_place:
        overlap = "It must not overlap an input."
    shared = _REDUCTION * spec.takes("reduction") + _SHARED_PARAMETERS.format(overlap=overlap)
    return f"{own}\n{shared}{'' if has_returns else _RETURNS}{heading[1:]}{rest}"

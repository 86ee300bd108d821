"""Answers that share no code and no method with the package.

Losses come from `tests.formulas`, and their derivatives from PyTorch's autograd.
"""

from math import prod

import mpmath
import numpy as np

from tests import formulas
from tests.arrays import F64
from tests.losses import KNOWN
from tests.problems import map_arrays


def _mean_divisor(problem, tensors, losses):
    loss = KNOWN[problem.operator]
    if "ignore_index" not in loss.options:
        return losses.numel()
    labels = tensors["labels"].flatten()
    if (ignored := problem.options.get("ignore_index")) is not None:
        labels = labels[labels != ignored]
    if loss.keeps_axis:
        return len(labels) * losses.shape[problem.options.get("axis", -1)]
    return len(labels) if tensors.get("weight") is None else tensors["weight"][labels].sum()


def _unreduced(loss, tensors, options):
    """Return a list of the loss's results."""
    formula, axis = getattr(formulas, loss.name), options.get("axis", -1)
    own = {name: tensors.get(name, options[name]) for name in loss.options if name in options}
    if not loss.has_axis:
        return [formula(*(tensors[name] for name in loss.inputs), **own)]
    wide = [name for name in loss.inputs if loss.role(name).extent == "input"]
    rows = [
        x.movedim(axis, -1) for x in formulas.torch().broadcast_tensors(*map(tensors.get, wide))
    ]
    *samples, length = rows[0].shape
    if not prod(samples):
        return [rows[0].movedim(-1, axis) if loss.keeps_axis else sum(rows).sum(-1)] * loss.results
    flat = {name: x.reshape(-1, length) for name, x in zip(wide, rows, strict=True)}
    inputs = (flat[x] if x in flat else tensors[x].expand(samples).flatten() for x in loss.inputs)
    results = formula(*inputs, **own)
    if loss.keeps_axis:
        return [results.reshape(*samples, length).movedim(-1, axis)]
    return [x.reshape(samples) for x in (results if loss.results > 1 else [results])]


def _hessian_diagonal(gradient, x, axis):
    """Samples are independent, so one more backward pass per class gives the whole diagonal."""
    torch = formulas.torch()

    def second(part):
        # A gradient that is piecewise constant may have no graph of its own.
        return torch.autograd.grad((part + 0 * x.sum()).sum(), x, retain_graph=True)[0]

    if axis is None or not x.numel():
        return second(gradient) if x.numel() else torch.zeros_like(x)
    parts = [second(gradient.select(axis, j)).select(axis, j).clone() for j in range(x.shape[axis])]
    return torch.stack(parts, axis)


def value_names(loss):
    return ["value", *(f"value {number}" for number in range(1, loss.results))]


def loss_reference(problem, precision=F64, hessian=False):
    """Return "value" and each gradient by its input's name, or the first gradient and "hessian"."""
    torch, loss = formulas.torch(), KNOWN[problem.operator]
    arguments = map_arrays(np.asarray, problem.inputs | problem.options)
    tensors = {
        name: torch.from_numpy(np.array(x, np.int64 if name == "labels" else precision, order="C"))
        for name, x in arguments.items()
        if isinstance(x, np.ndarray)
    }
    names = loss.inputs[:1] if hessian else loss.wrt(problem)
    variables = [tensors[name].requires_grad_() for name in names]

    def option(name, default):
        return tensors.get(name, default if arguments.get(name) is None else arguments[name])

    losses = [x * option("sample_weight", 1.0) for x in _unreduced(loss, tensors, arguments)]
    reduction = "none" if hessian else option("reduction", loss.reduction)
    own_divisor = _mean_divisor(problem, tensors, losses[0]) if reduction == "mean" else 1
    divisor = option("divisor", own_divisor)
    totals = [x if reduction == "none" else x.sum() for x in losses]
    results = dict(zip(value_names(loss), (x / divisor for x in totals), strict=True))
    upstreams = 1.0 if hessian else option("grad_output", 1.0)
    upstreams = upstreams if isinstance(upstreams, tuple) else (upstreams,) * loss.results
    upstreams = [torch.from_numpy(np.asarray(x).astype(precision)) for x in upstreams]
    # A mean over nothing is NaN, but its gradient is zero.
    objectives = results.values() if divisor else [totals[0] * 0]
    objective = sum((x * up).sum() for x, up in zip(objectives, upstreams, strict=True))
    # So that an input with no effect has a gradient too.
    objective = objective + sum(x.flatten()[:0].sum() for x in variables)
    gradients = torch.autograd.grad(
        objective, variables, create_graph=hessian, materialize_grads=True
    )
    results |= zip(names, gradients, strict=True)
    if hessian:
        axis = option("axis", -1) if loss.has_axis and not loss.keeps_axis else None
        results["hessian"] = _hessian_diagonal(gradients[0], variables[0], axis)
        if problem.options.get("positive") and "sigmoid_focal" in loss.name:
            # The lower bound treats the loss as a constant times the plain cross-entropy.
            plain = problem.but(gamma=0.0, positive=False)
            entropy = loss_reference(plain, precision, hessian=True)
            with np.errstate(invalid="ignore"):
                bound = results["value"].detach().numpy() / entropy["value"] * entropy["hessian"]
            results["hessian"] = results["hessian"].fmax(torch.from_numpy(np.asarray(bound)))
    return {name: x.detach().numpy().astype(F64) for name, x in results.items()}


def getitem_reference(problem, precision=F64):
    grad_output, shape, index = map_arrays(np.asarray, problem.inputs).values()
    total = np.zeros(shape, precision)
    if problem.options.get("accumulate"):
        total[...] = problem.options["out"].astype(precision)
    # Plain indexing says which cell each element goes to. `add.at` alone would refuse some indices.
    cells = np.arange(total.size).reshape(shape)[index]
    values = np.broadcast_to(np.asarray(grad_output).astype(precision), np.shape(cells))
    np.add.at(total.reshape(-1), np.ravel(cells), values.ravel())
    return {"value": total.astype(F64)}


def directional_derivative(function, x, direction, step=1e-6):
    """Central differences of the scalar `function`, for float64 `x`."""
    assert x.dtype == F64
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def exact(formula, x):
    """Return the mpmath function `formula` and its derivative at each of `x`, rounded once."""
    with mpmath.workprec(250):
        points = [mpmath.mpf(float(point)) for point in x]
        return np.array([(formula(at), mpmath.diff(formula, at)) for at in points], F64).T


def by_autograd(formula, problem):
    """The value and the gradients in float64. `formula` gives the unreduced loss of tensors."""
    torch, options = formulas.torch(), dict(problem.options)
    tensors = {
        name: torch.tensor(x.astype(F64), requires_grad=True) for name, x in problem.inputs.items()
    }
    weight, upstream = (
        torch.tensor(options.pop(name, 1.0), dtype=torch.float64)
        for name in ("sample_weight", "grad_output")
    )
    reduction, wrt = options.pop("reduction", "mean"), options.pop("wrt", list(tensors)[:1])
    value = formula(*tensors.values(), **options) * weight
    value = value if reduction == "none" else getattr(value, reduction)()
    gradients = torch.autograd.grad((value * upstream).sum(), [tensors[x] for x in wrt])
    return [x.detach().numpy() for x in (value, *gradients)]

"""Answers that share no code and no method with the package.

Losses come from PyTorch on the CPU and their derivatives from its autograd. PyTorch is imported
late, so that running the table without checking it does not need it.
"""

from functools import cache
from math import prod

import mpmath
import numpy as np

from tests.arrays import F64
from tests.operators import CROSS_ENTROPY, FOCAL, LOSSES
from tests.problems import map_arrays


@cache
def _torch():
    import torch

    torch.set_num_threads(1)
    return torch


def _functional():
    return _torch().nn.functional


# Each formula gives the unreduced loss. One with a class axis gets it last, under one sample axis.


def sigmoid_focal_loss(logits, targets, alpha=0.25, gamma=2.0):
    log_sigmoid = _functional().logsigmoid
    miss = targets * (-logits).sigmoid() + (1 - targets) * logits.sigmoid()
    entropy = -targets * log_sigmoid(logits) - (1 - targets) * log_sigmoid(-logits)
    balance = 1 if alpha in (None, -1) else alpha * targets + (1 - alpha) * (1 - targets)
    return balance * entropy * miss**gamma


def binary_cross_entropy_with_logits(logits, targets, pos_weight=None):
    return _functional().binary_cross_entropy_with_logits(
        logits, targets.expand_as(logits), pos_weight=pos_weight, reduction="none"
    )


def sparse_softmax_cross_entropy(
    logits, labels, weight=None, ignore_index=None, label_smoothing=0.0
):
    ignored = -100 if ignore_index is None else ignore_index
    return _functional().cross_entropy(
        logits,
        labels,
        weight,
        ignore_index=ignored,
        reduction="none",
        label_smoothing=label_smoothing,
    )


def multi_margin_loss(scores, labels, p=1, margin=1.0, weight=None):
    return _functional().multi_margin_loss(scores, labels, p, margin, weight, reduction="none")


def triplet_margin_loss(anchor, positive, negative, margin=1.0, p=2.0, eps=1e-6, swap=False):
    # The operator itself, since the function in torch.nn refuses a margin of 0.
    return _torch().triplet_margin_loss(anchor, positive, negative, margin, p, eps, swap, 0)


def _mean_divisor(problem, tensors, losses):
    if problem.operator != CROSS_ENTROPY.name:
        return losses.numel()
    labels = tensors["labels"].flatten()
    if (ignored := problem.options.get("ignore_index")) is not None:
        labels = labels[labels != ignored]
    return len(labels) if tensors.get("weight") is None else tensors["weight"][labels].sum()


def _unreduced(loss, tensors, options):
    formula = globals()[loss.name]
    inputs = [tensors[name] for name in loss.inputs]
    own = {name: tensors.get(name, options[name]) for name in loss.options if name in options}
    if not loss.has_axis:
        return formula(*inputs, **own)
    rows = [x.movedim(options.get("axis", -1), -1) for x in inputs if x.is_floating_point()]
    rows = _torch().broadcast_tensors(*rows)
    *samples, length = rows[0].shape
    if not prod(samples):
        return sum(x.sum(-1) for x in rows)
    labels = [x.flatten() for x in inputs if not x.is_floating_point()]
    return formula(*(x.reshape(prod(samples), length) for x in rows), *labels, **own).reshape(
        samples
    )


def _hessian_diagonal(gradient, x, axis):
    """Samples are independent, so one more backward pass per class gives the whole diagonal."""
    torch = _torch()

    def second(part):
        return torch.autograd.grad(part.sum(), x, retain_graph=True)[0]

    if axis is None or not x.numel():
        return second(gradient) if x.numel() else torch.zeros_like(x)
    parts = [second(gradient.select(axis, j)).select(axis, j).clone() for j in range(x.shape[axis])]
    return torch.stack(parts, axis)


def loss_reference(problem, precision=F64, hessian=False):
    """Return "value" and each gradient by its input's name, or the first gradient and "hessian"."""
    torch, loss = _torch(), LOSSES[problem.operator]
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

    losses = _unreduced(loss, tensors, arguments) * option("sample_weight", 1.0)
    reduction = "none" if hessian else option("reduction", loss.reduction)
    divisor = option(
        "divisor", _mean_divisor(problem, tensors, losses) if reduction == "mean" else 1
    )
    total = losses if reduction == "none" else losses.sum()
    results = {"value": total / divisor}
    # A mean over nothing is NaN, but its gradient is zero.
    objective = results["value"] if divisor else total * 0
    upstream = 1.0 if hessian else option("grad_output", 1.0)
    gradients = torch.autograd.grad((objective * upstream).sum(), variables, create_graph=hessian)
    results |= zip(names, gradients, strict=True)
    if hessian:
        axis = option("axis", -1) if loss.has_axis else None
        results["hessian"] = _hessian_diagonal(gradients[0], variables[0], axis)
        if problem.options.get("positive") and loss is FOCAL:
            # The lower bound treats the loss as a constant times the plain cross-entropy.
            logits = variables[0]
            entropy = sigmoid_focal_loss(logits, tensors["targets"], None, 0)
            bound = results["value"] / entropy * logits.sigmoid() * (-logits).sigmoid()
            results["hessian"] = results["hessian"].maximum(bound)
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

"""Each loss in PyTorch on the CPU, by PyTorch's own function where it has one.

A formula has the name of its loss, and gives it unreduced. One with a class axis gets that last,
under one axis of samples. PyTorch is imported late, so that running a case does not need it.
"""

from functools import cache, partial
from math import pi


@cache
def torch():
    import torch

    torch.set_num_threads(1)
    return torch


def functional():
    return torch().nn.functional


def sigmoid_focal_loss(logits, targets, alpha=0.25, gamma=2.0):
    log_sigmoid = functional().logsigmoid
    miss = targets * (-logits).sigmoid() + (1 - targets) * logits.sigmoid()
    entropy = -targets * log_sigmoid(logits) - (1 - targets) * log_sigmoid(-logits)
    balance = 1 if alpha in (None, -1) else alpha * targets + (1 - alpha) * (1 - targets)
    return balance * entropy * miss**gamma


def binary_cross_entropy_with_logits(logits, targets, pos_weight=None):
    return functional().binary_cross_entropy_with_logits(
        logits, targets.expand_as(logits), pos_weight=pos_weight, reduction="none"
    )


def sparse_softmax_cross_entropy(
    logits, labels, weight=None, ignore_index=None, label_smoothing=0.0, z_loss=0.0, **transform
):
    ignored, logits = _ignored(ignore_index), transformed(logits, **transform)
    losses = functional().cross_entropy(
        logits,
        labels,
        weight,
        ignore_index=ignored,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    return losses + z_loss * logits.logsumexp(1) ** 2 * (labels != ignored) if z_loss else losses


def _ignored(ignore_index):
    return -100 if ignore_index is None else ignore_index


def transformed(logits, temperature=1.0, softcap=None):
    return (logits if softcap is None else softcap * (logits / softcap).tanh()) / temperature


def _own(name):
    def formula(*inputs, **options):
        return getattr(functional(), name)(
            *torch().broadcast_tensors(*inputs), **options, reduction="none"
        )

    return formula


mse_loss, l1_loss, huber_loss = _own("mse_loss"), _own("l1_loss"), _own("huber_loss")
smooth_l1_loss, poisson_nll_loss = _own("smooth_l1_loss"), _own("poisson_nll_loss")
gaussian_nll_loss = _own("gaussian_nll_loss")


def _ramp(x):
    """It has slope 1 at the kink, as `clamp_min` had until PyTorch 2.14 made that 0."""
    return x.masked_fill(x < 0, 0)


def hinge_embedding_loss(distances, signs, margin=1.0):
    return distances.where(signs != -1, 0) + _ramp(margin - distances).where(signs != 1, 0)


def margin_ranking_loss(first, second, signs, margin=0.0):
    return _ramp(margin - signs * (first - second))


def binary_cross_entropy(probabilities, targets):
    # PyTorch's own has an epsilon in its second derivative.
    return -targets * probabilities.log() - (1 - targets) * (-probabilities).log1p()


def soft_margin_loss(scores, signs):
    # PyTorch's own has no gradient of the signs.
    return -functional().logsigmoid(signs * scores)


def hinge_loss(scores, signs):
    return (1 - signs * scores).relu()


def log_cosh_loss(predictions, targets):
    return (predictions - targets).cosh().log()


def quantile_loss(predictions, targets, quantile=0.5):
    return (
        quantile * (targets - predictions).relu() + (1 - quantile) * (predictions - targets).relu()
    )


def tweedie_loss(log_predictions, targets, power=1.5):
    mean, a, b = log_predictions.exp(), 2 - power, 1 - power
    if power == 1:
        return 2 * (targets * (targets / mean).log() - targets + mean)
    if power == 2:
        return 2 * ((mean / targets).log() + targets / mean - 1)
    return 2 * (targets**a / (a * b) - targets * mean**b / b + mean**a / a)


def kl_div(log_probabilities, targets, log_target=False):
    return _own("kl_div")(log_probabilities, targets, log_target=log_target).sum(1)


def nll_loss(log_probabilities, labels, weight=None, ignore_index=None):
    return functional().nll_loss(
        log_probabilities, labels, weight, ignore_index=_ignored(ignore_index), reduction="none"
    )


def softmax_cross_entropy(logits, targets, weight=None, label_smoothing=0.0):
    return functional().cross_entropy(
        logits, targets, weight, reduction="none", label_smoothing=label_smoothing
    )


def softmax_focal_loss(logits, labels, gamma=2.0, weight=None, ignore_index=None):
    miss = (logits.softmax(1) * (labels[:, None] != torch().arange(logits.shape[1]))).sum(1)
    return (miss + 1e-30) ** gamma * sparse_softmax_cross_entropy(
        logits, labels, weight, ignore_index
    )


def softmax_kl_div(logits, teacher_logits, temperature=1.0, reverse=False):
    pair = [(x / temperature).log_softmax(1) for x in (logits, teacher_logits)]
    return kl_div(*(pair[::-1] if reverse else pair), log_target=True)


def log_prob_and_entropy(logits, labels, ignore_index=None, **transform):
    policy = torch().distributions.Categorical(logits=transformed(logits, **transform))
    is_kept = labels != _ignored(ignore_index)
    return policy.log_prob(labels * is_kept) * is_kept, policy.entropy() * is_kept


def multilabel_margin_loss(scores, labels):
    return functional().multilabel_margin_loss(scores, labels, reduction="none")


def multi_margin_loss(scores, labels, p=1, margin=1.0, weight=None):
    return functional().multi_margin_loss(scores, labels, p, margin, weight, reduction="none")


def triplet_margin_loss(anchor, positive, negative, margin=1.0, p=2.0, eps=1e-6, swap=False):
    distance = partial(functional().pairwise_distance, p=p, eps=eps)
    far = distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return _ramp(margin + distance(anchor, positive) - far)


def sparse_sigmoid_focal_loss(logits, labels, ignore_index=None, **options):
    targets = labels[:, None] == torch().arange(logits.shape[1])
    losses = sigmoid_focal_loss(logits, targets.to(logits.dtype), **options)
    return losses if ignore_index is None else losses * (labels != ignore_index)[:, None]


def cosine_embedding_loss(first, second, signs, margin=0.0):
    cosine = (first * second).sum(1) / (first.norm(dim=1) * second.norm(dim=1))
    return (1 - cosine).where(signs == 1, 0) + _ramp(cosine - margin).where(signs == -1, 0)


def softmax_js_div(logits, teacher_logits, temperature=1.0, beta=0.5):
    student, teacher = ((x / temperature).softmax(1) for x in (logits, teacher_logits))
    mixture = beta * teacher + (1 - beta) * student
    own, other = ((p * (p / mixture).log()).sum(1) for p in (student, teacher))
    return (1 - beta) * own + beta * other


def _overlap(boxes, targets, eps):
    """The intersection over the union, the union, and the sides of the enclosing box."""
    low, high = boxes[:, :2].maximum(targets[:, :2]), boxes[:, 2:].minimum(targets[:, 2:])
    shared = (high - low).prod(1) * (high > low).all(1)
    union = sum((x[:, 2:] - x[:, :2]).prod(1) for x in (boxes, targets)) - shared
    hull = boxes[:, 2:].maximum(targets[:, 2:]) - boxes[:, :2].minimum(targets[:, :2])
    return shared / (union + eps), union, hull


def box_iou_loss(boxes, targets, eps=1e-7):
    return 1 - _overlap(boxes, targets, eps)[0]


def generalized_box_iou_loss(boxes, targets, eps=1e-7):
    iou, union, hull = _overlap(boxes, targets, eps)
    return 1 - iou + (hull.prod(1) - union) / (hull.prod(1) + eps)


def distance_box_iou_loss(boxes, targets, eps=1e-7):
    iou, _, hull = _overlap(boxes, targets, eps)
    own, other = ((x[:, :2] + x[:, 2:]) / 2 for x in (boxes, targets))
    return 1 - iou + (own - other).square().sum(1) / (hull.square().sum(1) + eps)


def complete_box_iou_loss(boxes, targets, eps=1e-7):
    own, other = (((x[:, 2] - x[:, 0]) / (x[:, 3] - x[:, 1])).atan() for x in (boxes, targets))
    mismatch = (2 / pi * (own - other)) ** 2
    weight = mismatch / (box_iou_loss(boxes, targets, eps) + mismatch + eps)
    return distance_box_iou_loss(boxes, targets, eps) + weight.detach() * mismatch


def labelled_probe(logits, targets, labels, signs, weight=None, ignore_index=None):
    columns = torch().arange(logits.shape[1])
    weight = torch().ones(len(columns), dtype=logits.dtype) if weight is None else weight
    at_label = (labels[:, None] == columns) * weight * logits * targets
    spread = weight * (1 + columns % 3) * targets * (logits - logits.mean(1, keepdim=True)) ** 2
    losses = at_label.sum(1) + (2 + signs) * spread.mean(1)
    return losses if ignore_index is None else losses * (labels != ignore_index)


def paired_probe(first, second, signs):
    factors = 1 + torch().arange(first.shape[1]) % 3
    return (factors * (first + second) ** 2).sum(1), signs * first.square().sum(1)

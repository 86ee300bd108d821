"""A sample weight of 0 masks its sample exactly, and an upstream gradient of 0 its gradient."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends import EMULATOR, GPU, NUMPY, only
from tests.cases import CASES
from tests.checks import verify
from tests.compilers.recorder import plans_of
from tests.losses import KNOWN, LOG_PROB, PAIRED_PROBE
from tests.operators import CROSS_ENTROPY, Random
from tests.optional import library
from tests.problems import BACKWARD, FUSED
from tests.spoiling import copy, every_third

LOSS_CASES = [case for case in CASES if case.problem().operator in KNOWN]


class Samples:
    """Every third sample of a problem."""

    def __init__(self, problem):
        self.problem, self.loss = problem, KNOWN[problem.operator]
        axis = problem.options.get("axis", -1)
        shape = np.broadcast_shapes(*(np.shape(problem.inputs[x]) for x in self.loss.gradients))
        self.chosen = np.asarray(every_third(self.loss.samples(shape, axis)))
        is_row = self.chosen.shape != shape
        self.elements = np.broadcast_to(
            np.expand_dims(self.chosen, axis) if is_row else self.chosen, shape
        )

    def zeroed(self):
        """A factor for each sample, which is 0 for the chosen ones."""
        return np.where(self.chosen, 0, 1.5).astype(np.float32)

    def poison(self, names):
        """These inputs, with the worst values in the chosen samples, where no others share them."""
        poisoned = {}
        for name in names:
            array = self.problem.inputs[name]
            hit = self._part_of(array, self.loss.role(name).extent == "input")
            if hit is None or array.dtype.kind in "bu" or 0 in array.strides:
                continue
            values = [-7, 127, -2] if array.dtype.kind == "i" else [np.nan, -np.inf, np.inf, 255]
            poisoned[name] = copy(array)
            poisoned[name][hit] = np.resize(values, hit.sum())
        return poisoned

    def assert_zero(self, results):
        for result in results:
            hit = self._part_of(result, result.shape == self.elements.shape)
            assert hit is None or not result.ndim or not result[hit].astype(float).any()

    def _part_of(self, array, has_elements):
        hit = self.elements if has_elements else self.chosen
        return hit if isinstance(array, np.ndarray) and array.shape == hit.shape else None


def check_weight(problem, backend, method):
    samples = Samples(problem)
    clean = problem.but(sample_weight=samples.zeroed())
    poisoned = clean.but(**samples.poison(samples.loss.gradients))
    samples.assert_zero(verify(poisoned, backend, method, answer_of=clean))


def check_upstream(problem, backend):
    samples = Samples(problem)
    poison, results = samples.poison(samples.loss.inputs), samples.loss.results
    upstream = samples.zeroed() if results == 1 else (samples.zeroed(),) * results
    clean = problem.but(grad_output=upstream, **({"reduction": "none"} if results == 1 else {}))
    clean.options.pop("positive", None)
    samples.assert_zero(verify(clean.but(**poison), backend, BACKWARD, answer_of=clean))


def check_one_upstream(problem, backend, zero):
    samples = Samples(problem)
    upstream = zero if samples.loss.results == 1 else (zero,) * samples.loss.results
    poisoned = problem.but(grad_output=upstream, **samples.poison(samples.loss.inputs))
    for gradient in poisoned.results(backend, BACKWARD):
        assert not gradient.astype(float).any()


def check_case(case, backend):
    with backend.shrunk(case.device, case.wave) as device:
        check_weight(case.problem(), device, case.methods[-1])
        check_upstream(case.problem(), device)


@only(NUMPY, GPU)
@pytest.mark.parametrize("case", LOSS_CASES, ids=lambda case: case.id)
def test_masked_samples_may_hold_anything(backend, case):
    with backend.shrunk(case.device, case.wave) as device:
        check_weight(case.problem(), device, case.methods[-1])
        # On a GPU it would compile another kernel for every case. The tests below stand in.
        if not backend.has_kernels:
            check_upstream(case.problem(), device)


@only(EMULATOR, GPU)
@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize(
    "skeleton", ["RowsDirect", "RowsShort", "RowsTiled", "RowsAcross", "RowsMerge", "Fold"]
)
def test_in_each_kernel_of_a_row_loss(backend, skeleton, has_labels):
    check_case(first_case(skeleton, has_labels, has_rows=True), backend)


@only(EMULATOR, GPU)
@pytest.mark.parametrize("skeleton", ["ElementsPacks", "ElementsPatches", "ElementsTiled", "Fold"])
def test_in_each_kernel_of_an_elementwise_loss(backend, skeleton):
    case = first_case(skeleton, has_labels=False, has_rows=False)
    check_case(case, backend)
    with backend.shrunk(case.device, case.wave) as device:
        check_one_upstream(case.problem(), device, 0.0)


@only(EMULATOR, GPU)
def test_in_grouped_rows(backend):
    check_case(first_case("RowsGrouped", has_labels=False, has_rows=True), backend)


@cache
def first_case(skeleton, has_labels, has_rows):
    for case in LOSS_CASES:
        problem = case.problem()
        kind = ("labels" in problem.inputs, KNOWN[problem.operator].has_axis)
        if kind == (has_labels, has_rows) and problem.first.size and case.methods[-1] != "__call__":
            launches = [launch for plan in plans_of(case) for launch in plan.launches]
            if any(launch.kernel.skeleton == skeleton for launch in launches):
                return case
    raise AssertionError(f"no case runs {skeleton}")


def check_loss(loss, backend, *, scalars):
    problem = loss.draw((7, 24), wrt=loss.gradients)
    check_upstream(problem, backend)
    reduced = problem if loss.results > 1 else problem.but(reduction="mean")
    for zero in (0.0, np.zeros((), np.float32)) if scalars else ():
        check_one_upstream(reduced, backend, zero)


@only(NUMPY, GPU)
@pytest.mark.parametrize("loss", KNOWN.values(), ids=str)
def test_an_upstream_of_0_masks_in_every_loss(backend, loss):
    check_loss(loss, backend, scalars=not backend.has_kernels)


@only(EMULATOR, GPU)
@pytest.mark.parametrize(
    "name", ["l1_loss", CROSS_ENTROPY.name, LOG_PROB.name, "multilabel_margin_loss"]
)
def test_one_upstream_for_all_samples_in_the_kernels_of_each_family(backend, name):
    check_loss(KNOWN[name], backend, scalars=True)


def test_an_upstream_of_0_leaves_the_value_alone(backend):
    for loss in (KNOWN["l1_loss"], CROSS_ENTROPY):
        problem = loss.draw((7, 24), reduction="none", grad_output=0.0)
        value, gradient = verify(problem, backend, FUSED)
        assert value.all() and not gradient.any()


def test_each_upstream_masks_the_share_of_its_own_result(backend):
    clean = PAIRED_PROBE.draw((7, 24), grad_output=(Random(), np.zeros(7, np.float32)))
    # Only the second result depends on the signs. The NumPy path would refuse these.
    signs = np.full(7, np.nan, np.float32) if backend.has_kernels else clean.inputs["signs"]
    verify(clean.but(signs=signs), backend, BACKWARD, answer_of=clean)


def test_a_bad_label_still_counts_where_its_upstream_does(backend):
    problem = CROSS_ENTROPY.draw((3, 24), grad_output=np.array([0, 1, 1], np.float32))
    problem.inputs["labels"][:2] = -1
    with pytest.raises(IndexError, match=r"labels\[1\] is -1"):
        problem.but(check=True).results(backend, BACKWARD)
    if backend.has_kernels:
        (gradient,) = problem.results(backend, BACKWARD)
        assert not gradient[0].any() and np.isnan(gradient[1]).all()


def test_missing_targets_that_are_left_out_after_the_loss(device):
    torch, functional = library("torch"), library("cupyloss.torch.nn.functional")
    depths = torch.tensor([2.0, 2.0], device=device, requires_grad=True)
    targets = torch.tensor([torch.nan, 1.0], device=device)
    functional.l1_loss(depths, targets, reduction="none").nanmean().backward()
    assert_array_equal(depths.grad.cpu(), [0, 1])


@pytest.mark.gpu
def test_where_the_backward_pass_takes_up_the_sums_of_the_forward_pass(cuda):
    torch, functional = library("torch"), library("cupyloss.torch.nn.functional")
    logits = torch.randn(4096, 32_768, device=cuda)
    labels = torch.randint(32_768, (4096,), device=cuda)
    expected = logits[1].softmax(0) - torch.nn.functional.one_hot(labels[1], 32_768)
    logits[::2] = torch.nan
    logits.requires_grad_()
    functional.cross_entropy(logits, labels, reduction="none")[1::2].sum().backward()
    assert not logits.grad[::2].any()
    assert_allclose(logits.grad[1].cpu(), expected.cpu(), rtol=1e-4)

"""What a loss leaves of its tensors, and sizes and numbers that change under autograd."""

import pytest
import torch

import cupyloss as cl
import cupyloss.torch as ct
from cupyloss._call.cache import PLANS, SHORTCUTS
from cupyloss.torch.nn import functional as F

LOSSES = {
    "drop-in": F.l1_loss,
    "autograd": ct.mse_loss,
    "arrays": lambda x, t: x.sum() + float(cl.mse_loss(x.detach(), t)),
    "getitem": lambda x, t: ct.getitem(x, t.long()).sum(),
    "head": lambda x, t: ct.linear_cross_entropy(x, t, torch.tensor([0, 1])).sum(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_tensors_on_the_cpu_can_still_be_resized(name, dtype):
    """FSDP2 frees a weight by resizing its storage."""
    x, targets = torch.ones(2, 3, dtype=dtype, requires_grad=True), torch.zeros(2, 3, dtype=dtype)
    (loss := LOSSES[name](x, targets)).backward()
    for tensor in (x, targets, x.grad, loss):
        tensor.untyped_storage().resize_(256)
        assert tensor.untyped_storage().nbytes() == 256


@pytest.mark.parametrize("name", ["drop-in", "autograd", "head"])
def test_a_target_that_was_made_in_inference_mode(device, name):
    x = torch.linspace(-1, 2, 6, device=device).reshape(2, 3).requires_grad_()
    targets = torch.linspace(1, 0, 12, device=device).reshape(2, 6)[:, ::2]
    expected = torch.autograd.grad(LOSSES[name](x, targets), x)
    with torch.inference_mode():
        frozen = targets.repeat_interleave(2, 1)[:, ::2]
    loss = LOSSES[name](x, frozen)
    with torch.inference_mode():
        frozen.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)


def test_sizes_and_numbers_that_change_at_every_step(device):
    generator, cached = torch.Generator().manual_seed(0), []
    for step in range(1, 25):
        x = torch.randn(3 + step, 7, 2 + step % 5, generator=generator).to(device).requires_grad_()
        labels = torch.randint(7, x[:, 0].shape, generator=generator).to(device)
        options = {"label_smoothing": 0.5 / step, "reduction": "sum"}
        ours = ct.sparse_softmax_cross_entropy(x, labels, axis=1, divisor=step, **options)
        theirs = torch.nn.functional.cross_entropy(x, labels, **options) / step
        rows = torch.randint(len(x), (2 * step,), generator=generator).to(device)
        ours, theirs = (
            ours + ct.getitem(x, (rows, step % 7)).sum(),
            theirs + x[rows, step % 7].sum(),
        )
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (ours, theirs)))
        cached.append(list(PLANS) + list(SHORTCUTS))
    assert cached[-1] == cached[0]


def test_each_backward_pass_has_the_numbers_of_its_own_call(device):
    x = torch.tensor([3.0], device=device, requires_grad=True)
    losses = [ct.huber_loss(x, x.detach() * 0, delta=delta) for delta in (0.5, 2.0)]
    assert [torch.autograd.grad(loss, x)[0].item() for loss in losses] == [0.5, 2.0]


def test_a_loss_that_drops_an_axis_is_contiguous_as_pytorchs_is(device):
    logits = torch.randn(5, 3, 4, device=device).permute(2, 1, 0)
    labels = torch.zeros(4, 5, dtype=torch.long, device=device)
    assert F.cross_entropy(logits, labels, reduction="none").is_contiguous()

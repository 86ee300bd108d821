"""What `fuse_loss` assumes of other libraries' insides still holds. A failure names the assumption.

Those about FSDP and ZeRO-3 need processes, and are in ``test_transformers_parallel.py``.
"""

import inspect

import pytest

from tests.optional import library

torch, transformers = library("torch"), library("transformers")
private = library("cupyloss.transformers._private")


def hooks_are_listed():
    layer = torch.nn.Identity()
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(max)
    layer.register_forward_hook(min, prepend=True)
    return [[*x.values()] for x in private.forward_hooks(layer)] == [[print], [min, max]]


def backward_hooks_are_seen():
    layer = torch.nn.Identity()
    before = private.has_backward_hooks(layer)
    layer.register_full_backward_hook(print)
    return private.has_backward_hooks(layer) and not before


def trainer_has(method, variable):
    code = inspect.unwrap(getattr(transformers.Trainer, method)).__code__
    return code.co_qualname == f"Trainer.{method}" and variable in code.co_varnames + code.co_names


ASSUMPTIONS = {
    "Module._forward_hooks": hooks_are_listed,
    "Module._backward_hooks": backward_hooks_are_seen,
    private.REPLICATE: lambda: private.REPLICATE in torch.nn.parallel.replicate.__code__.co_names,
    "Tensor._version": lambda: (
        private.version(torch.ones(1).neg_()) > private.version(torch.ones(1))
    ),
    "Tensor._base": lambda: private.is_part_of_a_flat_buffer(torch.ones(9)[:4].view(2, 2)),
    "Trainer.prediction_step": lambda: trainer_has("prediction_step", "prediction_loss_only"),
    "Trainer.label_smoother": lambda: trainer_has("compute_loss", "label_smoother"),
    "Trainer.compute_loss_func": lambda: trainer_has("compute_loss", "compute_loss_func"),
}


@pytest.mark.parametrize("name", ASSUMPTIONS)
def test_assumption(name):
    versions = f"PyTorch {torch.__version__} or transformers {transformers.__version__}"
    assert ASSUMPTIONS[name](), f"{versions} has changed {name}"

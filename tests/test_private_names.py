"""The private names of PyTorch and CuPy still do what they are used for. A failure names one."""

import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from cupyloss._gpu.private import owned_by_graph
from tests.optional import library, torchscript
from tests.toolchain import CHECKOUT

_private = library("cupyloss.torch._private")


def seen_by(run):
    answers = []
    run(lambda x: answers.append(_private.is_eager()) or x + 1)(torch.ones(2))
    return answers[0]


def within(context):
    def run(function, x):
        with context:
            return function(x)

    return lambda function: lambda x: run(function, x)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, upstream: 2 * upstream)


def applied():
    x = torch.ones((), requires_grad=True)
    return torch.autograd.grad(_private.eager_apply(Double)(x), x)[0] == 2


def stays_coalesced():
    table = torch.ones(3, requires_grad=True)
    library("cupyloss.torch").getitem(table, [2, 0, 2], sparse=True).sum().backward()
    return table.grad.is_coalesced()


PYTORCH = {
    "all that is_eager asks": lambda: seen_by(lambda function: function),
    "_len_torch_dispatch_stack": lambda: not seen_by(within(FlopCounterMode(display=False))),
    "forward_ad._current_level": lambda: not seen_by(within(forward_ad.dual_level())),
    "_are_functorch_transforms_active": lambda: not seen_by(torch.vmap),
    "get_interpreter_stack or TransformType": lambda: (
        [
            run(lambda x: x + _private.is_within("Functionalize"))(torch.zeros(1)).item()
            for run in (torch.func.functionalize, torch.vmap)
        ]
        == [1, 0]
    ),
    "is_functorch_wrapped_tensor or get_unwrapped": lambda: all(
        torch.vmap(lambda x: x + _private.is_tracked(x))(torch.zeros(1, requires_grad=needs))
        == needs
        for needs in (False, True)
    ),
    "_is_tracing": lambda: not seen_by(lambda f: lambda x: torchscript().trace(f, x)),
    "DispatchKey.PreDispatch": lambda: not seen_by(lambda f: make_fx(f, pre_dispatch=True)),
    "_inductor.config.triton.cudagraphs": lambda: (
        torch._inductor.list_mode_options("reduce-overhead")["triton.cudagraphs"]
        and not _private.makes_cuda_graphs()
    ),
    "_is_zerotensor": lambda: _private.is_known_zero(torch._efficientzerotensor(2)),
    "_FunctionBase.apply": applied,
    "_sparse_coo_tensor_with_dims_and_tensors": lambda: (
        _private.coalesced(torch.tensor([1]), torch.ones(1), (2,)).to_dense().tolist() == [0, 1]
    ),
    "queue_callback, _indices or _coalesced_": stays_coalesced,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", PYTORCH)
def test_pytorch(name):
    assert PYTORCH[name](), f"PyTorch {torch.__version__} has changed {name}"


@pytest.mark.gpu
def test_pytorchs_cuda_getCurrentRawStream(cuda):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _private.raw_stream(torch.cuda.current_device()) == stream.cuda_stream


@pytest.mark.gpu
def test_cupys_graph_host_funcargs(gpu):
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        owned = owned_by_graph(stream)
        stream.end_capture()
    assert owned == []


def test_no_other_module_uses_one():
    private = re.compile(r"\btorch(\.[a-z]\w*)*\._[A-Za-z]|\bcupy(\.[a-z]\w*)*\._[a-z]|_graph_host")
    for path in (CHECKOUT / "cupyloss").rglob("*.py"):
        if "private" not in path.name:
            assert not private.search(path.read_text().replace("cupyloss.torch", "")), path

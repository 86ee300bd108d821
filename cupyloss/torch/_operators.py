"""Custom operators, for whatever traces or watches a loss: the compiler, export, a dispatch mode.

One pair serves all losses. A string spells the arguments, and the floats travel beside it.

A float that changes between the steps of a compiled function arrives as a tensor on the host. A
CUDA graph would replay the value that it saw first, so such a call goes to a second pair, which
the compiler leaves out of its graphs.
"""

from __future__ import annotations

from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from cupyloss.torch._private import is_transformed, makes_cuda_graphs
from cupyloss.torch._tensors import materialised, savable

Arguments = Mapping[str, Any]
_TENSOR, _FLOAT, _CHANGING = "tensor", "float", "changing"


class Kernels(NamedTuple):
    """Each function takes the tensors and the other arguments, by name."""

    title: str
    new_values: Callable[[Mapping[str, Tensor], Arguments], list[Tensor]]
    values: Callable[[Mapping[str, Tensor], Arguments], list[Tensor]]
    gradients: Callable[..., list[Tensor]]
    """It also takes the names to differentiate by, and the upstream gradients."""


KERNELS: dict[str, Kernels] = {}


def values(name: str, tensors: Mapping[str, Tensor], settings: Arguments) -> Any:
    spelling, arrays, floats = _encode(name, tensors, settings)
    results = _VALUES[_is_changing(spelling)](name, spelling, arrays, floats)
    return tuple(results) if len(results) > 1 else results[0]


def gradients(
    name: str,
    tensors: Mapping[str, Tensor],
    settings: Arguments,
    wanted: Sequence[int],
    upstreams: Sequence[Tensor],
) -> list[Tensor]:
    return _call_gradients(name, *_encode(name, tensors, settings), list(wanted), list(upstreams))


def _call_gradients(name: str, spelling: str, *arguments: Any) -> list[Tensor]:
    results: list[Tensor] = _GRADIENTS[_is_changing(spelling)](name, spelling, *arguments)
    return results


def _is_changing(spelling: str) -> int:
    # The compiler of PyTorch 2.9 indexes no list with a bool.
    return int(f"={_CHANGING}" in spelling)


def _encode(
    name: str, tensors: Mapping[str, Tensor], settings: Arguments
) -> tuple[str, list[Tensor], list[float]]:
    if is_transformed():
        raise RuntimeError(
            f"cupyloss.torch.{KERNELS[name].title} works neither in forward mode nor under "
            f"torch.func: use cupyloss.torch.nn.functional if it has this loss, and else call "
            f"backward()"
        )
    words, arrays, floats = [f"{key}={_TENSOR}" for key in tensors], list(tensors.values()), []
    for key, given in settings.items():
        # The compiler may have made an integer symbolic, and must now fix it.
        value = guard_scalar(given) if type(given) is int else given
        if isinstance(value, float) and not has_static_value(value):
            # Only arithmetic keeps the compiler from making a graph for each value.
            number = torch.ones((), dtype=torch.float64, device="cpu") * value
            arrays.append(torch.ops.cupyloss.placed_number(number, arrays[0]))
            words.append(f"{key}={_CHANGING}")
        elif isinstance(value, float):
            floats.append(value)
            words.append(f"{key}={_FLOAT}")
        else:
            words.append(f"{key}={value!r}".replace(";", r"\x3b"))
    return ";".join(words), arrays, floats


torch.library.define("cupyloss::placed_number", "(Tensor number, Tensor first) -> Tensor")


@torch.library.impl("cupyloss::placed_number", "CompositeImplicitAutograd")
def _placed_number(number: Tensor, first: Tensor) -> Tensor:
    """A float that changes stays on the host, where reading it costs no wait.

    But Inductor cannot cut CUDA graphs around a host tensor that lives across them. As an
    operator, this is traced late enough to see whether Inductor is to make such graphs.
    """
    return number * (first.new_ones((), dtype=number.dtype) if makes_cuda_graphs() else 1)


def _plain(tensor: Tensor) -> Tensor:
    """A subclass that gets past the dispatcher, such as MONAI's, holds its values as any tensor."""
    return materialised(tensor.as_subclass(Tensor))


def _decode(
    spelling: str, arrays: Sequence[Tensor], floats: Sequence[float], *, is_fake: bool = False
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors: dict[str, Tensor] = {}
    settings: dict[str, Any] = {}
    array, number = iter(arrays), iter(floats)
    for key, _, word in (item.partition("=") for item in spelling.split(";")):
        if word == _TENSOR:
            tensors[key] = next(array) if is_fake else _plain(next(array))
        elif word == _CHANGING:
            # No shape depends on a float, so its default will do.
            settings |= {} if is_fake else {key: next(array).item()}
        elif word.startswith("torch."):
            settings[key] = getattr(torch, word.removeprefix("torch."))
        else:
            settings[key] = next(number) if word == _FLOAT else literal_eval(word)
    return tensors, settings


def _values(name: str, spelling: str, arrays: list[Tensor], floats: list[float]) -> list[Tensor]:
    return KERNELS[name].values(*_decode(spelling, arrays, floats))


def _gradients(
    name: str,
    spelling: str,
    arrays: list[Tensor],
    floats: list[float],
    wanted: list[int],
    upstreams: list[Tensor],
) -> list[Tensor]:
    tensors, settings = _decode(spelling, arrays, floats)
    wrt = tuple(list(tensors)[i] for i in wanted)
    return KERNELS[name].gradients(tensors, settings, wrt, list(map(_plain, upstreams)))


def _new_values(
    name: str, spelling: str, arrays: list[Tensor], floats: list[float]
) -> list[Tensor]:
    return KERNELS[name].new_values(*_decode(spelling, arrays, floats, is_fake=True))


def _new_gradients(
    name: str,
    spelling: str,
    arrays: list[Tensor],
    floats: list[float],
    wanted: list[int],
    upstreams: list[Tensor],
) -> list[Tensor]:
    return [torch.empty_like(arrays[i]) for i in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.loss, ctx.spelling, arrays, ctx.floats = inputs
    ctx.save_for_backward(*savable(arrays))


def _backward(ctx: Any, upstreams: list[Tensor]) -> tuple[Any, ...]:
    needs, arrays = ctx.needs_input_grad[2], list(ctx.saved_tensors)
    wanted = [i for i, is_needed in enumerate(needs) if is_needed]
    results = iter(_call_gradients(ctx.loss, ctx.spelling, arrays, ctx.floats, wanted, upstreams))
    # Autograd takes an empty list for one of tensors.
    return None, None, [next(results) if x else None for x in needs], None if ctx.floats else []


def _save_title(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.title = KERNELS[inputs[0]].title


def refuse_second_derivative(ctx: Any, *gradients: Any) -> Any:
    """`once_differentiable` would not do: under a constant upstream gradient it returns a constant,
    and a gradient penalty would silently be dropped."""
    raise RuntimeError(f"cupyloss.torch.{ctx.title} has no second derivative")


def _define(name: str, run: Any, fake: Any, backward: Any, save: Any) -> tuple[Any, Any]:
    """Return the operator for calls with constant floats, and the one for calls with others."""
    pair = (
        torch.library.custom_op(name, run, mutates_args=()),
        torch.library.custom_op(
            f"{name}_uncaptured", run, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
        ),
    )
    for operator in pair:
        operator.register_fake(fake)
        operator.register_autograd(backward, setup_context=save)
    return pair


_VALUES = _define("cupyloss::loss", _values, _new_values, _backward, _save)
_GRADIENTS = _define(
    "cupyloss::loss_backward", _gradients, _new_gradients, refuse_second_derivative, _save_title
)

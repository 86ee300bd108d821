"""The losses of `cupyloss`, and indexing, as differentiable functions of JAX arrays.

On a GPU the kernels run on XLA's stream and in XLA's memory. On the CPU the NumPy path runs.
"""

import typing as _typing

import cupyloss as _cupyloss
from cupyloss._api.names import pointer_for as _pointer_for
from cupyloss.jax._getitem import getitem
from cupyloss.jax._losses import function_of as _function_of
from cupyloss.jax._losses import wrap

__all__ = ["getitem", "wrap"]
for name in _cupyloss.__all__:
    if hasattr(loss := getattr(_cupyloss, name), "_spec"):
        globals()[name] = loss._spec.adapted["jax"] = _function_of(loss)
        __all__ += [name]
del loss, name

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]: ...

else:
    __getattr__ = _pointer_for(__name__)

"""The losses of `cupyloss`, and indexing, as autograd functions on PyTorch tensors.

GPU tensors are read in place on PyTorch's current stream, and CPU tensors take the NumPy path.
"""

import typing as _typing

import cupyloss as _cupyloss
from cupyloss._api.names import pointer_for as _pointer_for
from cupyloss._heads.chains import ChainSpec as _ChainSpec
from cupyloss._heads.spec import HeadSpec as _HeadSpec
from cupyloss.torch._arguments import Function as _Function
from cupyloss.torch._chains import function_of as _chain_of
from cupyloss.torch._getitem import getitem
from cupyloss.torch._heads import function_of as _head_of
from cupyloss.torch._heads import with_ids as _with_ids
from cupyloss.torch._losses import function_of as _function_of
from cupyloss.torch._wrap import wrap

_MAKERS: dict[type, _Function] = {_HeadSpec: _head_of, _ChainSpec: _chain_of}
_LOSSES = {
    name: _MAKERS.get(type(loss._spec), _function_of)(loss)
    for name in _cupyloss.__all__
    if hasattr(loss := getattr(_cupyloss, name), "_spec")
}
_LOSSES["log_prob_and_entropy"] = _with_ids(_LOSSES["log_prob_and_entropy"])
globals().update(_LOSSES)
for name, function in _LOSSES.items():
    getattr(_cupyloss, name)._spec.adapted["torch"] = function
del loss, name, function

__all__ = ["getitem", "wrap"]
__all__ += list(_LOSSES)

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _Function: ...

else:
    __getattr__ = _pointer_for(__name__)

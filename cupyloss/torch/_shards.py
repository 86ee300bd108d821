"""A head whose vocabulary is split over processes, by a process group or as DTensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed

from cupyloss._gpu.dlpack import is_instance
from cupyloss._heads.library import Library
from cupyloss._heads.spec import HeadSpec
from cupyloss.torch._private import arrived


class Group:
    """The processes that each hold some rows of the weight, in rank order."""

    def __init__(self, group: Any, library: Library, tensors: Mapping[str, Tensor]) -> None:
        self._group, self.ranks = group, distributed.get_world_size(group)
        weight, flat = tensors["linear_weight"], tensors["labels"].reshape(-1).long()
        is_copied = weight.ndim != 2 or not library.is_matrix(weight)
        checksum = (flat * torch.arange(1, len(flat) + 1, device=flat.device)).sum()
        own = torch.cat([flat.new_tensor([len(weight), is_copied, len(flat)]), checksum[None]])
        words, copied, counts, checksums = self.gather(own).T.tolist()
        # A weight that FSDP has sharded looks the same, but there each rank has its own batch.
        if len(set(counts)) > 1 or len(set(checksums)) > 1:
            raise ValueError(
                "the ranks that share the vocabulary must all have the same tokens, but their "
                "labels differ. If FSDP has sharded the weight, call the loss inside the forward "
                "pass of the module that holds it"
            )
        self.first, self.total = sum(words[: distributed.get_rank(group)]), sum(words)
        self.widest, self.is_any_copied = max(words), any(copied)

    def gather(self, x: Tensor) -> Tensor:
        whole = x.new_empty((self.ranks, *x.shape))
        distributed.all_gather(list(whole), x, self._group)
        return whole

    def add_up(self, x: Tensor) -> None:
        distributed.all_reduce(x, group=self._group)


def is_dtensor(x: object) -> bool:
    # The compiler of PyTorch 2.11 fails on a look into `sys.modules`, so other tensors avoid it.
    return hasattr(x, "placements") and is_instance(x, "torch.distributed.tensor", "DTensor")


def localised(
    spec: HeadSpec, tensors: Mapping[str, Any], group: Any
) -> tuple[dict[str, Tensor], Any, int]:
    """Return plain tensors that autograd links to the DTensors, and the vocabulary's group.

    A head that has no slices needs the whole of a sharded weight on each rank. The last result is
    the bytes of what is gathered, and of its gradients.
    """
    own = dict(tensors)
    if not (names := [name for name, x in own.items() if is_dtensor(x)]):
        return own, group, 0
    if group is not None:
        raise TypeError("leave out process_group with DTensors, whose mesh has the group")
    for name in names:
        has_words = any(name in layer[1:] for layer in spec.layers)
        _check_placements(name, own[name].placements, has_words=has_words)
    weight = own["linear_weight"]
    if spec.slices and (axis := _split_axis(weight)) is not None:
        group, own["linear_weight"] = weight.device_mesh.get_group(axis), weight.to_local()
        if "linear_bias" in own:
            own["linear_bias"] = _split_like(weight, own["linear_bias"])
    gathered = [x for x in own.values() if _split_axis(x) is not None]
    spent = sum(x.numel() * x.itemsize * (1 + x.requires_grad) for x in gathered)
    own = {name: arrived(x.full_tensor() if is_dtensor(x) else x) for name, x in own.items()}
    return own, group, spent


def _split_axis(x: Any) -> int | None:
    """The axis of its mesh along which `x` is sharded, if there is one."""
    placements = x.placements if is_dtensor(x) else ()
    return next((axis for axis, own in enumerate(placements) if own.is_shard()), None)


def _split_like(weight: Any, bias: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    if bias.shape != weight.shape[:1]:
        raise ValueError(
            f"linear_bias must have shape {tuple(weight.shape[:1])}, that of the whole "
            f"vocabulary, got {tuple(bias.shape)}"
        )
    mesh = weight.device_mesh
    if not is_dtensor(bias):
        bias = DTensor.from_local(bias, mesh, [Replicate()] * mesh.ndim)
    return bias.redistribute(mesh, weight.placements).to_local()


def replicated(value: Tensor, like: Any) -> Tensor:
    """Return a result as a DTensor, if the input `like` is one."""
    if not is_dtensor(like):
        return value
    result: Tensor = like.from_local(value, like.device_mesh, like.placements)
    return result


def _check_placements(name: str, placements: Iterable[Any], *, has_words: bool) -> None:
    from torch.distributed.tensor import Shard

    others = [x for x in placements if not x.is_replicate()]
    if others and not (has_words and others == [Shard(0)] and type(others[0]) is Shard):
        wanted = "replicated, or Shard(0) along one axis of its mesh" if has_words else "replicated"
        raise ValueError(
            f"{name} is a DTensor with placements {placements}, but must be {wanted}: "
            f"pass {name}.redistribute(placements=...)"
        )

"""A head whose vocabulary is split over processes, by a process group or as DTensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed

from cupyloss._gpu.dlpack import is_instance

_BY_WORDS = ("linear_weight", "linear_bias", "teacher_weight", "teacher_bias")


class Group:
    """The processes that each hold some rows of the weight, in rank order."""

    def __init__(self, group: Any, weight: Tensor, labels: Tensor) -> None:
        self._group = group
        flat = labels.reshape(-1).long()
        checksum = (flat * torch.arange(1, len(flat) + 1, device=flat.device)).sum()
        own = torch.cat([flat.new_tensor([len(weight), len(flat)]), checksum[None]])
        words, counts, checksums = self.gather(own).T.tolist()
        # A weight that FSDP has sharded looks the same, but there each rank has its own batch.
        if len(set(counts)) > 1 or len(set(checksums)) > 1:
            raise ValueError(
                "the ranks that share the vocabulary must all have the same tokens, but their "
                "labels differ. If FSDP has sharded the weight, call the loss inside the forward "
                "pass of the module that holds it"
            )
        self.first, self.total = sum(words[: distributed.get_rank(group)]), sum(words)
        self.widest: int = max(words)

    def gather(self, x: Tensor) -> Tensor:
        whole = x.new_empty((distributed.get_world_size(self._group), *x.shape))
        distributed.all_gather(list(whole), x, self._group)
        return whole

    def add_up(self, x: Tensor) -> None:
        distributed.all_reduce(x, group=self._group)


def is_dtensor(x: object) -> bool:
    return type(x) is not Tensor and is_instance(x, "torch.distributed.tensor", "DTensor")


def localised(tensors: Mapping[str, Any], *, may_split: bool) -> tuple[dict[str, Tensor], Any]:
    """Return plain tensors that autograd links to the DTensors, and the vocabulary's group.

    Unless the head `may_split` its vocabulary, each rank gets the whole of a sharded weight.
    """
    from torch.distributed.tensor import DTensor, Replicate

    for name, x in tensors.items():
        if isinstance(x, DTensor):
            _check_placements(name, x.placements)
    own, group = dict(tensors), None
    weight, bias = own["linear_weight"], own.get("linear_bias")
    is_split = [x.is_shard() for x in weight.placements] if isinstance(weight, DTensor) else []
    if may_split and any(is_split):
        mesh = weight.device_mesh
        group, own["linear_weight"] = mesh.get_group(is_split.index(True)), weight.to_local()
        if bias is not None:
            if bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"linear_bias must have shape {tuple(weight.shape[:1])}, that of the whole "
                    f"vocabulary, got {tuple(bias.shape)}"
                )
            if not isinstance(bias, DTensor):
                bias = DTensor.from_local(bias, mesh, [Replicate()] * mesh.ndim)
            own["linear_bias"] = bias.redistribute(mesh, weight.placements).to_local()
    own = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in own.items()}
    return {name: _arrived(x) for name, x in own.items()}, group


def replicated(value: Tensor, like: Any) -> Tensor:
    """Return a result as a DTensor, if the input `like` is one."""
    if not is_dtensor(like):
        return value
    result: Tensor = like.from_local(value, like.device_mesh, like.placements)
    return result


def _check_placements(name: str, placements: Iterable[Any]) -> None:
    from torch.distributed.tensor import Shard

    others = [x for x in placements if not x.is_replicate()]
    has_words = name in _BY_WORDS
    if others and not (has_words and others == [Shard(0)] and type(others[0]) is Shard):
        wanted = "replicated, or Shard(0) along one axis of its mesh" if has_words else "replicated"
        raise ValueError(
            f"{name} is a DTensor with placements {placements}, but must be {wanted}: "
            f"pass {name}.redistribute(placements=...)"
        )


def _arrived(x: Tensor) -> Tensor:
    """The result of a collective may still be on its way. A copy waits for it."""
    module = "torch.distributed._functional_collectives"
    return x.clone() if is_instance(x, module, "AsyncCollectiveTensor") else x

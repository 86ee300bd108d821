"""The numbers that describe a kind of card, with one table for each kind."""

from cupyloss._plan.tuning.cdna import CDNA
from cupyloss._plan.tuning.fields import Tuning
from cupyloss._plan.tuning.nvidia import NVIDIA
from cupyloss._plan.tuning.rdna import RDNA

__all__ = ["CDNA", "NVIDIA", "RDNA", "Tuning"]

"""Fused PyTorch optimizers that adapt their step to curvature."""

from importlib import import_module, metadata
from types import ModuleType

from acss import smoothness
from acss.optimizer import FusedOptimizer, measure
from acss.optimizers import SGD, Adadelta, Adagrad, Adam, AdamW, NAdam, RMSprop
from acss.stats import Stats
from acss.step_sizes.auto_lr import AutoLR
from acss.step_sizes.base import StepSize
from acss.step_sizes.clipped import Clipped
from acss.step_sizes.curvature import Curvature
from acss.step_sizes.normalized import Normalized
from acss.step_sizes.polyak import Polyak
from acss.step_sizes.sharpness_aware import SharpnessAware
from acss.step_sizes.strongly_adapted import StronglyAdapted

__version__ = metadata.version("acss-kernels")
__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AutoLR",
    "Clipped",
    "Curvature",
    "FusedOptimizer",
    "NAdam",
    "Normalized",
    "Polyak",
    "RMSprop",
    "SharpnessAware",
    "Stats",
    "StepSize",
    "StronglyAdapted",
    "measure",
    "smoothness",
]


def __getattr__(name: str) -> ModuleType:
    # The integrations load their frameworks, so each waits for its first use.
    if name in ("lightning", "transformers"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

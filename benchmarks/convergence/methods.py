"""The optimizers that are compared."""

from collections.abc import Callable
from typing import Any

import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import nn

import acss
from benchmarks.convergence.tasks.task import Task
from benchmarks.convergence.training import WARM_UP

Params = list[nn.Parameter]
Optimizer = Callable[..., Any]  # any of the functions below that make one


def adamw_options(task: Task) -> dict[str, Any]:
    return {"betas": (0.5 if task.players else 0.9, 0.999), "weight_decay": task.weight_decay}


def sgd_options(task: Task) -> dict[str, Any]:
    return {
        "momentum": 0.5 if task.players else 0.9,
        "weight_decay": 5e-4 * (task.weight_decay > 0),
    }


def adamw(params: Params, task: Task, lr: float) -> Any:
    return torch.optim.AdamW(params, lr, fused=True, **adamw_options(task))


def sgd(params: Params, task: Task, lr: float) -> Any:
    return torch.optim.SGD(params, lr, fused=True, **sgd_options(task))


def adamw_narrow(params: Params, task: Task, lr: float, state: str) -> Any:
    state_dtype = getattr(torch, state)
    return acss.AdamW(params, lr, step_size=None, state_dtype=state_dtype, **adamw_options(task))


def adamw_auto(params: Params, task: Task) -> Any:
    return acss.AdamW(params, step_size=acss.AutoLR(steps=task.steps), **adamw_options(task))


def adamw_auto_no_length(params: Params, task: Task) -> Any:
    return acss.AdamW(params, step_size=acss.AutoLR(), **adamw_options(task))


def sgd_auto(params: Params, task: Task) -> Any:
    return acss.SGD(params, step_size=acss.AutoLR(steps=task.steps), **sgd_options(task))


def sgd_auto_no_length(params: Params, task: Task) -> Any:
    return acss.SGD(params, step_size=acss.AutoLR(), **sgd_options(task))


AUTOMATIC = adamw_auto, adamw_auto_no_length, sgd_auto, sgd_auto_no_length


def prodigy(params: Params, task: Task) -> Any:
    return Prodigy(params, safeguard_warmup=True, use_bias_correction=True, **adamw_options(task))


def schedule_free(params: Params, task: Task) -> Any:
    """At its default rate."""
    warm_up = round(WARM_UP * task.steps)
    return AdamWScheduleFree(params, warmup_steps=warm_up, **adamw_options(task))

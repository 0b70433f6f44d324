"""The optimizer classes. Each inherits its namesake's arguments and checks, but not its step."""

import torch

from acss.optimizer import FusedOptimizer
from acss_kernels import rules


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` (HeavyBall and NAG too), with `step_size` and `backend`."""

    update_rule = rules.SGD


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, with `step_size` and `backend`."""

    update_rule = rules.ADAGRAD


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with `step_size` and `backend`."""

    update_rule = rules.RMSPROP


class Adadelta(FusedOptimizer, torch.optim.Adadelta):
    """`torch.optim.Adadelta`, with `step_size` and `backend`."""

    update_rule = rules.ADADELTA


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` (AMSGrad too), with `step_size` and `backend`."""

    update_rule = rules.ADAM


class AdamW(FusedOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, with `step_size` and `backend`."""

    update_rule = rules.ADAM


class NAdam(FusedOptimizer, torch.optim.NAdam):
    """`torch.optim.NAdam` (NAdamW too), with `step_size` and `backend`."""

    update_rule = rules.NADAM

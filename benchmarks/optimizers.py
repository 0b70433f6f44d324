"""The twelve optimizers of the ACSS paper."""

from typing import Any

# For each: its class, its options, and how many state tensors it keeps.
OPTIMIZERS: dict[str, tuple[str, dict[str, Any], int]] = {
    "SGD": ("SGD", {}, 0),
    "HeavyBall": ("SGD", {"momentum": 0.9}, 1),
    "NAG": ("SGD", {"momentum": 0.9, "nesterov": True}, 1),
    "Adagrad": ("Adagrad", {}, 1),
    "RMSProp": ("RMSprop", {}, 1),
    "RMSPropMomentum": ("RMSprop", {"momentum": 0.9}, 2),
    "Adadelta": ("Adadelta", {}, 2),
    "Adam": ("Adam", {}, 2),
    "AdamW": ("AdamW", {}, 2),
    "AMSGrad": ("Adam", {"amsgrad": True}, 3),
    "NAdam": ("NAdam", {}, 2),
    "NAdamW": ("NAdam", {"weight_decay": 0.01, "decoupled_weight_decay": True}, 2),
}

"""What the training-stack tests share: a rule of each kind, and where the oracle ends with it."""

import acss
from helpers import loss_of, objective
from oracle import Oracle

STEPS = 14  # enough for AutoLR's distance estimate to count
TOLERANCE = 1e-8
ADAMW = {"lr": 0.01, "eps": 1e-3}
# The cap is never active, so a wrong ratio shows in the weights.
RULES = {
    "Curvature": ("SGD", {"lr": 1e-3, "momentum": 0.5}, acss.Curvature(1e9, normalize=False)),
    "Curvature-held": ("AdamW", ADAMW, acss.Curvature(1e9, probe_every=3, scope="tensor")),
    "None": ("AdamW", ADAMW, None),
    "Normalized": ("AdamW", ADAMW, acss.Normalized()),
    "Clipped": ("AdamW", ADAMW, acss.Clipped(0.05)),
    "Polyak": ("SGD", {"lr": 0.1}, acss.Polyak(gamma=0.2)),
    "StronglyAdapted": ("SGD", {"lr": 0.1}, acss.StronglyAdapted(rtol=1e-11)),
    "SharpnessAware": ("AdamW", ADAMW, acss.SharpnessAware(0.2)),
    # Far above its cap, so that most steps do not probe, while the oracle's all do.
    "Curvature-auto": ("SGD", {"lr": 1e-3, "momentum": 0.5}, acss.Curvature(probe_every="auto")),
    "AutoLR": ("AdamW", ADAMW, acss.AutoLR(steps=40)),
}


def in_thirds(model, x):
    return sum(loss_of(model, part) for part in x.chunk(3)) / 3


def optimizer_for(rule, params):
    name, options, step_size = RULES[rule]
    return getattr(acss, name)(params, step_size=step_size, **options)


def oracle_after(rule, model, data, loss=loss_of, clip=None):
    """The oracle after a step on each batch. Step k draws the random numbers of seed k."""
    name, options, step_size = RULES[rule]
    oracle = Oracle(name, model.parameters(), step_size, **options)
    for seed, batch in enumerate(data):
        oracle.step(*objective(model, lambda model, batch=batch: loss(model, batch), seed), clip)
    return oracle

"""The optimizers in float64 NumPy, from their definitions. It shares no code with the product."""

import inspect
import math

import numpy as np
import torch
from scipy.optimize import brentq

# Each case: the class's name and its options. A new update rule adds a row here.
CASES = {
    "SGD": ("SGD", {"lr": 0.05}),
    "HeavyBall": ("SGD", {"lr": 0.02, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "NAG": ("SGD", {"lr": 0.02, "momentum": 0.8, "nesterov": True}),
    "Adagrad": ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    "RMSProp": ("RMSprop", {"eps": 1e-3, "weight_decay": 0.1}),
    "RMSPropMomentum": ("RMSprop", {"eps": 1e-3, "momentum": 0.7, "centered": True}),
    "Adadelta": ("Adadelta", {"lr": 0.5, "rho": 0.8, "eps": 1e-3}),
    "Adam": ("Adam", {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "maximize": True}),
    "AdamW": ("AdamW", {"lr": 0.01, "eps": 1e-3}),
    "AMSGrad": ("Adam", {"lr": 0.01, "eps": 1e-3, "betas": (0.5, 0.6), "amsgrad": True}),
    "NAdam": ("NAdam", {"lr": 0.01, "eps": 1e-3, "momentum_decay": 0.1}),
    "NAdamW": ("NAdam", {"eps": 1e-3, "weight_decay": 0.1, "decoupled_weight_decay": True}),
}


def wide(tensor):
    tensor = tensor.detach().cpu()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor.resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy().copy()


def norm(arrays):
    return math.sqrt(sum(float((array**2).sum()) for array in arrays))


def updated(name, o, w, g, s):
    """The new weight. `s` is the parameter's state, which is advanced."""
    lr, t = o["lr"], s.get("step", 0) + 1
    s["step"] = t
    if name == "AdamW" or o.get("decoupled_weight_decay"):
        w = w - lr * o["weight_decay"] * w
    else:
        g = g + o["weight_decay"] * w

    def average(key, value, beta):
        s[key] = beta * s.get(key, 0) + (1 - beta) * value
        return s[key]

    if name == "SGD":
        if mu := o["momentum"]:
            s["b"] = mu * s["b"] + (1 - o["dampening"]) * g if "b" in s else g
            g = g + mu * s["b"] if o["nesterov"] else s["b"]
        return w - lr * g
    if name == "Adagrad":
        s["sum"] = s.get("sum", o["initial_accumulator_value"]) + g**2
        return w - lr / (1 + (t - 1) * o["lr_decay"]) * g / (np.sqrt(s["sum"]) + o["eps"])
    if name == "RMSprop":
        v = average("v", g**2, o["alpha"])
        if o["centered"]:
            v = v - average("m", g, o["alpha"]) ** 2
        s["b"] = o["momentum"] * s.get("b", 0) + g / (np.sqrt(v) + o["eps"])
        return w - lr * s["b"]
    if name == "Adadelta":
        delta = (
            g * np.sqrt(s.get("u", 0) + o["eps"]) / np.sqrt(average("v", g**2, o["rho"]) + o["eps"])
        )
        average("u", delta**2, o["rho"])
        return w - lr * delta
    beta1, beta2 = o["betas"]
    m, v = average("m", g, beta1), average("v", g**2, beta2)
    if o.get("amsgrad"):
        v = s["peak"] = np.maximum(s.get("peak", 0), v)
    if name == "NAdam":
        mu, mu_next = (beta1 * (1 - 0.96 ** (k * o["momentum_decay"]) / 2) for k in (t, t + 1))
        s["product"] = s.get("product", 1) * mu
        m = mu_next * m / (1 - s["product"] * mu_next) + (1 - mu) * g / (1 - s["product"])
    else:
        m = m / (1 - beta1**t)
    return w - lr * m / (np.sqrt(v / (1 - beta2**t)) + o["eps"])


class Oracle:
    """Every parameter has its own options, so that groups need no special case."""

    def __init__(self, name, params, step_size=None, **options):
        signature = inspect.signature(getattr(torch.optim, name)).parameters.values()
        self.defaults = {p.name: p.default for p in signature} | options
        self.name, self.step_size = name, step_size
        self.weights, self.options, self.states = [], [], []
        self.steps, self.curvatures, self.ratios = 0, None, []
        self.history, self.distance = [], 0  # AutoLR's
        self.add(params)

    def add(self, params, **options):
        for param in params:
            self.weights.append(wide(param))
            self.options.append(self.defaults | options)
            self.states.append({})

    def step(self, gradient, loss=None, clip=None):
        """`gradient(weights)` gives an array or None for each weight. `clip` acts after a probe."""
        signs = [-1 if options["maximize"] else 1 for options in self.options]

        def evaluate(weights):
            return [
                None if g is None else s * g for s, g in zip(signs, gradient(weights), strict=True)
            ]

        grads, rule, kind = evaluate(self.weights), self.step_size, type(self.step_size).__name__
        filled = [0 * w if g is None else g for w, g in zip(self.weights, grads, strict=True)]
        if kind == "SharpnessAware":
            reach = rule.rho / norm(filled) if norm(filled) else 0
            grads = evaluate([w + reach * g for w, g in zip(self.weights, filled, strict=True)])
            filled = [0 * w if g is None else g for w, g in zip(self.weights, grads, strict=True)]
        size, rate = norm(filled), None
        clipping = min(1, clip / (size + 1e-6)) if clip else 1
        scales = [clipping] * len(grads)
        if kind == "Curvature":
            scales = self._curvature_scales(filled, evaluate, clipping)
        elif kind == "Normalized":
            scales = [1 / size if size else 0] * len(grads)
        elif kind == "Clipped":
            scales = [min(1, rule.max_norm / (size + 1e-6))] * len(grads)
        elif kind == "Polyak":
            rate = min(
                rule.max_step, rule.gamma * max(loss(self.weights) - rule.f_star, 0) / size**2
            )
        elif kind == "StronglyAdapted":
            rate = self._pointwise_rate(filled, evaluate)
        elif kind == "AutoLR":
            rate = self._auto_rate([clipping * g for g in filled])
        for i, (g, scale) in enumerate(zip(grads, scales, strict=True)):
            if g is not None:
                options = self.options[i] if rate is None else self.options[i] | {"lr": rate}
                self.weights[i] = updated(
                    self.name, options, self.weights[i], scale * g, self.states[i]
                )
        self.steps += 1

    def _auto_rate(self, grads):
        """AutoLR with Adam and a constant lr, on a small model, before it thins out its samples."""
        w, g = (np.concatenate([x.ravel() for x in arrays]) for arrays in (self.weights, grads))
        if not self.history:
            sizes = sorted(np.sqrt((x**2).mean()) for x in self.weights if x.ndim > 1)
            self.size = sizes[(len(sizes) - 1) // 2]
        steps = self.step_size.steps
        reach = 3.3 / math.sqrt(max(64, (steps or 0) / 3))
        pace = max(reach * self.size / 8, 3 * self.distance)
        pace = min(pace, reach * max(self.size, 2 * self.distance))
        warmth = min(1, (self.steps + 1) / (max(steps / 20, 1) if steps else 25))
        usual = math.sqrt(np.mean([x @ x for x in (g, *(past for _, past, _ in self.history))]))
        self.history.append((w, g, warmth * pace**2 / usual))
        start = self.history[0][0]
        progress = sum(eta * g @ (start - w) for w, g, eta in self.history)
        pull = np.abs(sum(eta * g for _, g, eta in self.history)).sum()
        self.distance = max(self.distance, min(progress / pull, np.sqrt(((start - w) ** 2).mean())))
        return warmth * pace

    def _pointwise_rate(self, grads, evaluate):
        def excess(rate):
            there = evaluate([w - rate * g for w, g in zip(self.weights, grads, strict=True)])
            changes = [g if h is None else g - h for g, h in zip(grads, there, strict=True)]
            return norm(changes) - norm(grads) / 2

        long = next(2.0**power for power in range(-10, 20) if excess(2.0**power) > 0)
        return brentq(excess, long / 2, long, xtol=1e-14)

    def _curvature_scales(self, grads, evaluate, clipping):
        rule, lr = self.step_size, max(options["lr"] for options in self.options)

        def norms(arrays):
            if rule.scope == "global":
                return np.full(len(arrays), norm(arrays))
            return np.array([norm([array]) for array in arrays])

        sizes = norms(grads)
        with np.errstate(all="ignore"):
            if rule.probe_every == "auto" or self.steps % rule.probe_every == 0:
                triples = zip(self.weights, self.options, grads, strict=True)
                there = evaluate([w - options["lr"] * g for w, options, g in triples])
                changes = [g if h is None else g - h for g, h in zip(grads, there, strict=True)]
                self.curvatures = norms(changes) / sizes / lr
            ratios = np.fmin(rule.r_max, 1 / (lr * self.curvatures))
            self.ratios.append(ratios[0])
            return np.where(sizes > 0, ratios / sizes if rule.normalize else ratios * clipping, 0)

    def assert_matches(self, params, tolerance=1e-10):
        for param, weight in zip(params, self.weights, strict=True):
            np.testing.assert_allclose(wide(param), weight, rtol=tolerance, atol=tolerance)

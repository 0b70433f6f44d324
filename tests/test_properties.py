"""Seeded random shapes, strides, options and histories, against the oracle."""

import contextlib
import copy
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import acss
from helpers import TOLERANCE
from oracle import CASES, Oracle

shapes = st.lists(st.integers(0, 7), max_size=4) | st.sampled_from([[8191], [3, 5500]])
layouts = st.sampled_from(["plain", "reversed", "gaps", "shifted"])
step_sizes = st.one_of(
    st.sampled_from([None, acss.Normalized(), acss.Clipped(0.7)]),
    st.builds(
        acss.Curvature,
        st.sampled_from([0.5, 3.0, 10.0]),
        st.integers(1, 2),
        st.booleans(),
        st.sampled_from(["global", "tensor"]),
    ),
)


def laid_out(tensor, layout):
    if layout == "reversed":
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    if layout == "gaps":
        return torch.stack([tensor, tensor], -1)[..., 0]
    if layout == "shifted":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return tensor.contiguous()


def slope(weight):
    return 9 * weight + weight**3 + 1


def test_any_shapes_strides_and_options(target):
    @settings(max_examples=12 if target.is_emulated else 80)
    @given(
        st.lists(st.tuples(shapes, layouts, layouts), min_size=1, max_size=4),
        st.sampled_from(list(CASES)),
        step_sizes,
        st.sampled_from([torch.float32, torch.float64]),
        st.fixed_dictionaries({"maximize": st.booleans(), "weight_decay": st.floats(0, 0.2)}),
    )
    def check(tensors, case, step_size, dtype, extra):
        torch.manual_seed(0)
        name, options = CASES[case][0], CASES[case][1] | extra | {"lr": 0.02}
        params = [
            laid_out(torch.rand(s, dtype=dtype).to(target.device), how) for s, how, _ in tensors
        ]
        optimizer = getattr(acss, name)(
            params, step_size=step_size, backend=target.backend, **options
        )
        oracle = Oracle(name, params, step_size, **options)

        def closure():
            for param, (_, _, how) in zip(params, tensors, strict=True):
                param.grad = laid_out(slope(param), how)

        for _ in range(3):
            optimizer.step(closure)
            oracle.step(lambda weights: list(map(slope, weights)))
        oracle.assert_matches(params, TOLERANCE[dtype])

    check()


class History(RuleBasedStateMachine):
    on = None

    @initialize(
        case=st.sampled_from(list(CASES)),
        step_size=st.sampled_from([acss.Curvature(), acss.Clipped(2.0)]),
    )
    def start(self, case, step_size):
        torch.manual_seed(0)
        self.name, options = CASES[case]
        self.options = options | {"lr": 0.02, "maximize": False}
        self.step_size, self.params = step_size, [self.new_param((2, 3, 2, 2)), self.new_param(())]
        self.optimizer = self.new_optimizer(self.params)
        self.oracle = Oracle(self.name, self.params, step_size, **self.options)

    def new_param(self, shape):
        return torch.rand(shape, dtype=torch.float64, device=self.on.device)

    def new_optimizer(self, groups):
        return getattr(acss, self.name)(
            groups, step_size=self.step_size, backend=self.on.backend, **self.options
        )

    def closure(self, absent=None):
        for index, param in enumerate(self.params):
            param.grad = None if index == absent else slope(param)

    @rule(absent=st.none() | st.integers(0, 2), measured=st.booleans())
    def step(self, absent, measured):
        if measured:
            acss.measure(self.optimizer, lambda: self.closure(absent))
        self.optimizer.step(None if measured else lambda: self.closure(absent))
        self.oracle.step(lambda ws: [None if i == absent else slope(w) for i, w in enumerate(ws)])

    @rule(late=st.booleans(), raises=st.booleans())
    def fail(self, late, raises):
        def closure():
            self.closure()
            if self.optimizer.probing or not (late and self.step_size.probes):
                if raises:
                    raise MemoryError
                self.params[0].grad.fill_(math.nan)

        with pytest.raises(MemoryError) if raises else contextlib.nullcontext():
            self.optimizer.step(closure)

    @rule()
    def resume(self):
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        groups = [{"params": group["params"]} for group in self.optimizer.param_groups]
        self.optimizer = self.new_optimizer(groups)
        self.optimizer.load_state_dict(
            torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
        )

    @rule()
    def duplicate(self):
        self.params, self.optimizer = copy.deepcopy((self.params, self.optimizer))

    @rule(layout=layouts, dtype=st.sampled_from([torch.float32, torch.float64]))
    def convert(self, layout, dtype):
        self.params[0].grad = None
        self.params[0].data = laid_out(self.params[0].to(dtype), layout)

    @rule()
    def add_group(self):
        if len(self.params) < 4:
            self.params.append(self.new_param((5,)))
            self.optimizer.add_param_group({"params": self.params[-1:], "lr": 0.01})
            self.oracle.add(self.params[-1:], lr=0.01)

    @rule()
    def forget_state(self):
        self.optimizer.state.pop(self.params[0], None)
        self.oracle.states[0].clear()

    @rule()
    def replace_state(self):
        entry = self.optimizer.state.get(self.params[0], {})
        entry.update({key: laid_out(value.cpu(), "gaps") for key, value in entry.items()})
        if "exp_avg" in entry:
            entry["exp_avg"] = torch.zeros_like(entry["exp_avg"])
            self.oracle.states[0]["m"] = np.zeros(self.params[0].shape)

    @invariant()
    def agrees(self):
        self.oracle.assert_matches(self.params, 1e-4)


@pytest.mark.filterwarnings("ignore:acss has skipped")
def test_any_history(target):
    machine = type("History", (History,), {"on": target})
    examples = 4 if target.is_emulated else 60
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=20)
    )

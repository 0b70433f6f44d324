"""Steps on a stand-in for MPS: a device whose pointers say nothing, and that has no float64, no
`take` and no resizing. It is a script, because a process can register such a device only once."""

import warnings
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import acss

module = SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device: torch.zeros(1, dtype=torch.uint8),
)
_setup_privateuseone_for_python_backend("opaque", module)
DEVICE, CPU = torch.device("opaque", 0), torch.device("cpu")


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        assert values.dtype != torch.float64, "this device has no float64"
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError("the mode handles every op")


class Emulation(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [t for t in tree_flatten((args, kwargs))[0] if isinstance(t, torch.Tensor)]
        has_ours = any(isinstance(tensor, Opaque) for tensor in tensors)
        if has_ours:
            assert op.__name__.split(".")[0] not in ("take", "resize_"), op
            is_mixed = any(t.is_cpu and t.dim() for t in tensors)
            assert not is_mixed or op is torch.ops.aten.copy_.default, f"{op} mixes devices"
        stays = kwargs["device"].type == "opaque" if kwargs.get("device") else has_ours
        kwargs |= {"device": CPU} if stays and "device" in kwargs else {}
        inner, kwargs = tree_map_only(Opaque, lambda t: t.values_on_cpu, (args, kwargs))
        result = op(*inner, **kwargs)
        if args and result is inner[0]:
            return args[0]
        return tree_map_only(torch.Tensor, Opaque, result) if stays else result


def train(device, step_size):
    params = [torch.linspace(1, 2, size).to(device) for size in (3, 4)]
    optimizer = acss.NAdam(params, lr=0.1, step_size=step_size)

    def closure():
        for param in params:
            param.grad = param**3

    for _ in range(4):
        optimizer.step(closure)
    return [param.to(CPU) for param in params], optimizer.stats.grad_change


with Emulation(), warnings.catch_warnings(record=True) as caught:
    held = acss.Curvature(probe_every=2)
    for rule in (None, acss.Clipped(1.0), acss.AutoLR(), acss.Curvature(), held):
        torch.testing.assert_close(
            train(DEVICE, rule), train(CPU, rule), equal_nan=True, rtol=1e-4, atol=1e-6
        )
assert sum("several times slower" in str(warning.message) for warning in caught) == 1

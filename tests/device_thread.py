"""A program whose backward pass runs on one of autograd's device threads, as it does on a GPU.

It needs a process of its own, since a device can only be registered before autograd starts.
"""

import threading

import torch
from torch import nn

import acss


class Remote(torch.Tensor):
    """A CPU tensor that claims to be on the device."""

    @staticmethod
    def __new__(cls, values):
        remote = cls._make_wrapper_subclass(cls, values.shape, device="remote:0")
        remote.values_here = values
        return remote

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return Remote(op(args[0].values_here, *args[1:], **kwargs or {}))


class Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, on_backward):
        ctx.on_backward = on_backward
        return Remote(x.detach())

    @staticmethod
    def backward(ctx, grad):
        return ctx.on_backward(grad.values_here), None


class Fetch(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.values_here.clone())
    backward = staticmethod(lambda ctx, grad: Remote(grad))


def count_from_the_fifth_step(transform):
    net, x, count = nn.Linear(4, 4), torch.randn(3, 4), torch.zeros(())
    optimizer = acss.SGD(net.parameters(), 0.01)

    def on_backward(grad):
        assert threading.current_thread() is not threading.main_thread()
        grad = transform(grad)
        if step >= 4:
            count.add_(1)
        return grad

    for step in range(7):
        with torch.compiler.set_stance("fail_on_recompile" if step >= 2 else "default"):
            optimizer.step(
                lambda: Fetch.apply(Send.apply(net(x), on_backward)).sin().sum().backward()
            )
    return count


if __name__ == "__main__":
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("remote")
    assert count_from_the_fifth_step(torch.sin) == 3
    assert count_from_the_fifth_step(torch.compile(lambda grad: grad.sin(), backend="eager")) == 3

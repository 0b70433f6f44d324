"""Undoes what a probe's evaluation does to modules: their buffers, and others' gradients."""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from acss import discovery
from acss.distributed import local_part
from acss.roster import Roster


class BufferSnapshot:
    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self._bindings: list[tuple[Any, str, Any]] = []
        self._values: list[tuple[Tensor, Tensor]] = []
        for module in modules:
            self.add(module)

    def add(self, module: nn.Module) -> None:
        for name, buffer in module._buffers.items():
            self._bindings.append((module._buffers, name, buffer))
            if buffer is not None and _can_change(buffer):
                # Through .data, so that restoring does not invalidate graphs that saved it.
                data = local_part(buffer).data
                self._values.append((buffer, data.clone()))

    def restore(self) -> None:
        for buffers, name, buffer in self._bindings:
            buffers[name] = buffer
        for buffer, value in self._values:
            data = local_part(buffer).data
            if data.shape == value.shape:
                data.copy_(value)
            else:  # quantization observers resize theirs
                buffer.data = value.clone()


def _can_change(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_inference():
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()


class ModuleWatch:
    """Knows which modules an optimizer's closure may touch.

    The models that hold its parameters are found once. Any others, such as a GAN's
    discriminator, are caught by a forward hook. Compiled code skips that hook and warns about
    it, so in a process that compiles they are looked for in the closure's variables instead.
    """

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self._ours = set(map(id, roster.params))
        modules = discovery.models_holding(roster.params)
        self._own = [weakref.ref(module) for module in modules]
        self._with_foreign_params = [weakref.ref(m) for m in modules if self._foreign_params(m)]
        self._named: list[weakref.ref[nn.Module]] = []
        self._named_for: object = None
        candidates = discovery.live_modules() if roster.is_sharded else []
        self._sharded = [weakref.ref(m) for m in candidates if hasattr(type(m), "reshard")]

    def _foreign_params(self, module: nn.Module) -> list[Tensor]:
        params = module._parameters.items()
        return [param for _, param in params if param is not None and id(param) not in self._ours]

    def reshard(self) -> None:
        """FSDP2 may keep gathered weights, which would hide that the shards have moved."""
        for module in _alive(self._sharded):
            module.reshard()  # type: ignore[operator]

    def buffers_read_by_forward(self) -> BufferSnapshot:
        """Such as spectral norm's vectors. In training, a norm layer only writes its buffers."""
        modules = _alive(self._own)
        return BufferSnapshot(m for m in modules if m._buffers and not isinstance(m, _NormBase))

    def guard(self, closure: object) -> Callable[[], None]:
        """Starts to record modules as they are now. Returns the function that puts them back."""
        own = _alive(self._own)
        buffers = BufferSnapshot(module for module in own if module._buffers)
        seen, thread = set(map(id, own)), threading.get_ident()
        grads: dict[Tensor, Tensor | None] = {}

        def set_grads_aside(module: nn.Module) -> None:
            for param in self._foreign_params(module):
                if param.requires_grad and param.is_leaf and param not in grads:
                    grads[param], param.grad = param.grad, None

        def notice(module: nn.Module, inputs: object = None) -> None:
            if id(module) not in seen and threading.get_ident() == thread:
                for inner in module.modules():
                    if id(inner) not in seen:
                        seen.add(id(inner))
                        buffers.add(inner)
                        set_grads_aside(inner)

        for module in _alive(self._with_foreign_params):
            set_grads_aside(module)
        hook = None
        if compiled := discovery.compiled_frame_count():
            key = compiled, getattr(closure, "__code__", type(closure))
            if key != self._named_for:
                named = discovery.models_named_by(closure)
                self._named_for, self._named = key, [weakref.ref(module) for module in named]
            for module in _alive(self._named):
                notice(module)
        else:
            hook = nn.modules.module.register_module_forward_pre_hook(notice)

        def undo() -> None:
            if hook is not None:
                hook.remove()
            buffers.restore()
            for param, grad in grads.items():
                param.grad = grad

        return undo


def _alive(references: list[weakref.ref[nn.Module]]) -> list[nn.Module]:
    return [module for reference in references if (module := reference()) is not None]

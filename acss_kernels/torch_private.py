"""Every private name of torch that the project uses, each with the reason that it is needed.

tests/test_torch_private.py checks them, and tests/test_distributed.py those that need ranks.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Literal

import torch
from torch import Tensor

# The documented way to see every op, though its module's name has an underscore.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# One launch for many tensors. It is documented, as a beta.
foreach_copy = torch._foreach_copy_

# `torch.compiler.disable`, as torch.optim applies it: without importing the compiler, which takes
# seconds, until the function is first called.
never_compiled = torch._disable_dynamo

# The attribute that counts a tensor's in-place edits. Nothing public reads it.
VERSION = "_version"


# The last Python function before a backward pass. It is past every `TorchFunctionMode`'s turn.
BACKWARD_CODE = torch.autograd.graph._engine_run_backward.__code__


# Of the innermost one that this thread is running, wherever that was started, or else -1.
backward_pass_id = torch._C._current_graph_task_id


def is_operator(function: object) -> bool:
    """Whether it is one of `torch.ops`, which a custom op's wrapper calls."""
    return isinstance(function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def written_arguments(op: Any) -> list[tuple[int, str, bool]]:
    """The position and name of each of an op's arguments, and whether its schema writes it."""
    arguments = op._schema.arguments if hasattr(op, "_schema") else []
    return [(at, argument.name, argument.is_write) for at, argument in enumerate(arguments)]


def call_before_data_assignments(listener: Callable[[Tensor], None]) -> torch.library.Library:
    """`tensor.data = ...` reaches no dispatch mode. But it first runs an op that compares the two
    tensors' types, and a kernel for that op can listen. This one is reached only under a dispatch
    mode or for a tensor subclass, and stays registered for as long as the result lives."""
    op, key = "aten::_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
    original, library = torch.library.get_kernel(op, key), torch.library.Library("aten", "IMPL")

    @never_compiled
    def kernel(keys: torch.DispatchKeySet, tensor: Tensor, values: Tensor) -> Any:
        listener(tensor)
        return original.call_boxed(keys, tensor, values)

    library.impl(op, kernel, key, with_keyset=True)
    return library


def stored_values(sparse: Tensor) -> Tensor:
    """A sparse tensor's values. `values()` refuses an uncoalesced one, as gradients are."""
    return sparse._values()


def local_shard(dtensor: Any) -> Any:
    """`to_local()` makes a new view on each call, whose edits and identity tell nothing."""
    return dtensor._local_tensor


def flattened_mesh(mesh: Any) -> Any:
    """One process group for a mesh of several dimensions, as torchtitan makes it."""
    return mesh._flatten()


def is_fsdp1_parameter(param: Tensor) -> bool:
    """With `use_orig_params`, only this mark tells FSDP1's shards from whole parameters."""
    return "_fsdp_flattened" in vars(param) or "_is_flat_param" in vars(param)


def leave_unscaling_to_the_scaler(optimizer: torch.optim.Optimizer) -> None:
    """`fused=True` sets a mark with which GradScaler would hand us gradients still scaled."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def script_attributes(module: Any) -> list[str]:
    """The names of a TorchScript module's buffers and attributes, which live in C++."""
    kind = getattr(module, "_concrete_type", None)
    found = kind.get_attributes().items() if kind else ()
    return [name for name, (_, is_parameter) in found if not is_parameter]


# A probe must keep its hooks away from compiled code, which would be compiled again for them.
# Nothing public says whether there is any, or whether it ran.


def compiled_function_count() -> int:
    """It grows when `torch.compile` is called, and is zero in a process that has not called it."""
    backends = torch._dynamo.eval_frame.cached_backends
    # `torch.compiler.reset()` empties those, but the first call has also imported this module.
    return (
        len(backends) - (id(None) in backends) + ("torch._dynamo.repro.after_dynamo" in sys.modules)
    )


def compiled_call_count() -> int:
    """It grows when a compiled function is called, even under the stance "force_eager"."""
    return torch._dynamo.mutation_guard.GenerationTracker.generation


def compilation_count() -> int:
    """It grows when a function is compiled, or compiled again."""
    return torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.total()


def _wrapper_code(decorator: Any, name: str) -> CodeType:
    codes = (each for each in decorator.__call__.__code__.co_consts if isinstance(each, CodeType))
    return next(code for code in codes if code.co_name == name)


def compiled_function_code() -> CodeType:
    """The code of every function that `torch.compile` returns."""
    return _wrapper_code(torch._dynamo.eval_frame._TorchDynamoContext, "compile_wrapper")


def disabled_function_code() -> CodeType:
    """The code of every function that `torch.compiler.disable` returns."""
    return _wrapper_code(torch._dynamo.eval_frame.DisableContext, "_fn")


def who_disabled(frame: FrameType) -> Literal["user", "compiler", "torch"]:
    """For a frame of that code. The compiler does it for the graphs that it has built."""
    context = frame.f_locals["self"]
    if not context.wrapping:  # as with `never_compiled`
        return "torch"
    return "compiler" if str(context.msg).startswith("do not trace") else "user"


def compiled_codes() -> dict[int, Any]:
    """Its keys are the ids of the code objects that the compiler has written. It stays current."""
    return torch._dynamo.utils.orig_code_map.values


def is_compiler_at_work() -> bool:
    """Unlike `torch.compiler.is_compiling`, it also covers a backward pass's late compilation."""
    return torch._guards.CompileContext.try_get() is not None


def active_modes() -> list[Any]:
    """This thread's function modes, then its dispatch modes. `with` can only take off the last."""
    return [
        *map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())),
        *map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack())),
    ]


def set_active_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for _ in range(torch._C._len_torch_dispatch_stack()):
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        if isinstance(mode, TorchDispatchMode):
            torch._C._push_on_torch_dispatch_stack(mode)
        else:
            torch._C._push_on_torch_function_stack(mode)

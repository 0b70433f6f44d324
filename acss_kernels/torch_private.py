"""Every private name of torch that the project uses, each with the reason that it is needed.

tests/test_torch_private.py checks them, and tests/test_distributed.py those that need ranks.
"""

import sys
from types import CodeType
from typing import Any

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


def is_operator(function: object) -> bool:
    """Whether it is one of `torch.ops`, which a custom op's wrapper calls."""
    return isinstance(function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def written_arguments(op: Any) -> list[tuple[int, str, bool]]:
    """The position and name of each of an op's arguments, and whether its schema writes it."""
    arguments = op._schema.arguments if hasattr(op, "_schema") else []
    return [(at, argument.name, argument.is_write) for at, argument in enumerate(arguments)]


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


def compiled_function_code() -> CodeType:
    """The code of every function that `torch.compile` returns."""
    maker = torch._dynamo.eval_frame._TorchDynamoContext.__call__.__code__
    codes = (each for each in maker.co_consts if isinstance(each, CodeType))
    return next(code for code in codes if code.co_name == "compile_wrapper")


def compiled_codes() -> dict[int, Any]:
    """Its keys are the ids of the code objects that the compiler has written. It stays current."""
    return torch._dynamo.utils.orig_code_map.values


def is_compiler_at_work() -> bool:
    """Unlike `torch.compiler.is_compiling`, it also covers a backward pass's late compilation."""
    return torch._guards.CompileContext.try_get() is not None


def function_modes() -> list[Any]:
    """This thread's `TorchFunctionMode`s. `with` can only take off the last of them."""
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: list[Any]) -> None:
    for _ in function_modes():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)

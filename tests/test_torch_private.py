"""Each private name of torch that we use still does what we use it for."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.overrides import BaseTorchFunctionMode

from acss_kernels import torch_private

ROOT = Path(__file__).parent.parent


def test_no_other_file_uses_one():
    private = re.compile(r"torch(\.\w+)*\._(?!_)|from torch\S* import .*\b_[a-z]")
    sources = [*ROOT.glob("python/**/*.py"), *ROOT.glob("acss_kernels/**/*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "torch_private.py"
    ]


def test_versions_and_foreach_copies():
    targets, sources = [torch.zeros(2)], [torch.ones(2)]
    torch_private.foreach_copy(targets, sources)
    assert targets[0].tolist() == [1, 1] and getattr(targets[0], torch_private.VERSION) == 1


def test_a_dispatch_mode_sees_what_ops_write():
    written = []

    class Mode(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            written.extend(
                name for _, name, is_written in torch_private.written_arguments(op) if is_written
            )
            return op(*args, **kwargs)

    with Mode():
        torch.add(x := torch.ones(1).mul_(2), 1, out=x)
    assert written == ["self", "out"] and torch_private.is_operator(torch.ops.aten.add_)


def test_data_assignments_are_heard_first_and_work_as_before():
    """In a process of its own, since the op takes only one listener."""
    code = """if True:
        import pytest, torch
        from torch._subclasses import FakeTensorMode
        from torch.testing._internal.two_tensor import TwoTensor
        from torch.utils.flop_counter import FlopCounterMode
        from acss_kernels.torch_private import call_before_data_assignments

        sizes, x = [], torch.ones(1)
        library = call_before_data_assignments(lambda tensor: sizes.append(len(tensor)))
        x.data = torch.ones(2)
        with FlopCounterMode(display=False):
            x.data = torch.ones(3)
            with pytest.raises(RuntimeError, match="incompatible tensor type"):
                x.data = torch.ones(1).to_sparse()
        assert sizes == [2, 3] and len(x) == 3
        with FakeTensorMode():
            (fake := torch.ones(1)).data = torch.ones(5)
        assert len(fake) == 5
        pair = TwoTensor(x, x)
        pair.data = TwoTensor(torch.ones(4), torch.ones(4))
        assert len(pair) == 4
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_uncoalesced_gradients_values():
    table = nn.Embedding(3, 1, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    assert torch_private.stored_values(table.weight.grad).tolist() == [[1], [1]]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_modules_attributes():
    class Scripted(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1)

    names = torch_private.script_attributes(Scripted().norm)
    assert {"running_mean", "training"} <= set(names) and "weight" not in names


def test_a_grad_scaler_unscales_for_a_fused_optimizer_without_its_mark():
    param, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", 8.0)
    optimizer = torch.optim.SGD([param], fused=True)
    torch_private.leave_unscaling_to_the_scaler(optimizer)
    optimizer.step = lambda: param.grad.item()
    scaler.scale(param.sum()).backward()
    assert scaler.step(optimizer) == 1


def test_the_compilers_code_and_its_work():
    callers, at_work = [], []

    def backend(graph, inputs):
        at_work.append(torch_private.is_compiler_at_work())

        def run(x):
            at_work.append(torch_private.is_compiler_at_work())
            callers.extend(each.frame.f_code for each in inspect.stack(0))
            return graph(x)

        return run

    function = torch.compile(lambda x: x + 1, backend=backend)
    function(torch.ones(1))
    assert at_work == [True, False] and function.__code__ is torch_private.compiled_function_code()
    written = [code.co_name for code in callers if id(code) in torch_private.compiled_codes()]
    assert written == ["<lambda>"]


def test_a_mode_can_be_taken_from_under_another():
    with BaseTorchFunctionMode() as first, BaseTorchFunctionMode() as second:
        assert torch_private.active_modes() == [first, second]
        torch_private.set_active_modes([third := torch_private.TorchDispatchMode(), second])
        assert torch_private.active_modes() == [second, third]
        torch_private.set_active_modes([first, second])


def test_a_backward_pass_can_be_told_and_starts_in_the_known_code():
    found, x = [], torch.ones((), requires_grad=True)
    x.register_hook(
        lambda _: found.append((torch_private.backward_pass_id(), sys._getframe(1).f_code))
    )
    x.exp().backward()
    torch.autograd.grad(x.exp(), x)
    (first, code), (second, other_code) = found
    assert second > first > torch_private.backward_pass_id() == -1
    assert code is other_code is torch_private.BACKWARD_CODE


def test_who_disabled_the_compiler():
    def disablers():
        frames = (each.frame for each in inspect.stack(0))
        code = torch_private.disabled_function_code()
        return [torch_private.who_disabled(frame) for frame in frames if frame.f_code is code]

    def note_and_run(graph, inputs):
        return make_boxed_func(lambda *args: found.append(disablers()) or graph(*args))

    assert torch.compiler.disable(disablers)() == ["user"]
    assert torch_private.never_compiled(disablers)() == ["torch"]
    found, backend = [], aot_autograd(fw_compiler=note_and_run, bw_compiler=note_and_run)
    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones((), requires_grad=True)).backward()
    assert [set(each) for each in found] == [{"compiler"}] * 2


def test_the_compilers_counts():
    code = """if True:
        import torch
        from acss_kernels.torch_private import *

        def counts():
            return compiled_function_count() > 0, compiled_call_count(), compilation_count()

        assert not never_compiled(torch.compiler.is_compiling)() and counts() == (False, 0, 0)
        function = torch.compile(lambda x: x + 1, backend="eager")
        with torch.compiler.set_stance("force_eager"):
            function(torch.ones(1))
        assert counts() == (True, 1, 0)
        function(torch.ones(1)), function(torch.ones(1).double())
        assert counts() == (True, 3, 2)
        torch.compiler.reset()
        assert compiled_function_count()
    """
    subprocess.run([sys.executable, "-c", code], check=True)

"""What only a real GPU can show. The tests that take `target` also run on one when it is there."""

import copy

import pytest
import torch

import acss
from acss_kernels import backend_for, new_state, rule_options
from helpers import assert_same, batches, closure_of, handing_over, network
from oracle import Oracle, wide

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["cuda", "triton"])]


def job(*devices, size=70_001):
    """Parameters, g and g′: one of each on every device given."""
    return [[torch.randn(size, device=device) for device in devices] for _ in range(3)]


def assert_one_right_step(params, grads, probe_grads, backend):
    rule = acss.Curvature(1e9, normalize=False)
    oracle, answers = Oracle("SGD", params, rule, lr=0.1), iter([grads, probe_grads])
    oracle.step(lambda weights: list(map(wide, next(answers))))
    optimizer = acss.SGD(params, lr=0.1, step_size=rule, backend=backend)
    optimizer.step(handing_over(optimizer, params, grads, probe_grads))
    oracle.assert_matches(params, 1e-5)


def test_the_backend_runs_here(backend):
    assert backend_for("cuda", backend) == backend
    assert backend_for("cuda") == "cuda"


def test_a_cold_cache_gives_exactly_one_update(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if backend == "triton":
        from acss_kernels import triton

        for kernel in (triton.reduce_kernel, triton.decide_kernel, triton.update_kernel):
            kernel.device_caches.clear()
    assert_one_right_step(*job("cuda"), backend)


def test_more_chunks_than_resident_blocks(backend):
    assert_one_right_step(*job("cuda", "cuda", size=20_000_003), backend)


def test_the_current_stream_is_used(backend):
    param = torch.ones(1 << 20, device="cuda")
    param.grad = torch.zeros_like(param)
    optimizer = acss.SGD([param], lr=0.5, step_size=acss.Clipped(1e9), backend=backend)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        param.grad.fill_(1)
        optimizer.step()
        assert (param == 0.5).all()


def test_queued_steps_keep_their_own_tables(backend):
    param = torch.zeros(3, device="cuda")
    param.grad = torch.ones_like(param)
    optimizer = acss.SGD([param], lr=0.0, step_size=None, backend=backend)
    optimizer.step()
    torch.cuda._sleep(200_000_000)
    for lr in range(100):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    assert (param == -sum(range(100))).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_waits_only_in_a_rehearsal(backend, dtype):
    model, x = network().to("cuda", dtype), batches(1, device="cuda")[0].to(dtype)
    rule, lr = acss.Curvature(), torch.tensor(1e-3, device="cuda")
    optimizer = acss.AdamW(model.parameters(), lr, step_size=rule, backend=backend)
    for _ in range(10):
        optimizer.step(closure_of(model, x))
    before = copy.deepcopy(model[0].weight)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(25):
            optimizer.step(closure_of(model, x))
        stats = optimizer.stats
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stats.skipped == 0 and not torch.equal(before, model[0].weight)


def test_the_ops_replay_in_a_graph(backend):
    def run(captures):
        torch.manual_seed(0)
        params, grads, probe_grads = job("cuda", "cuda")
        state, saved = new_state("adam", params), list(map(torch.empty_like, params))
        lr, options = torch.tensor(0.1, device="cuda"), rule_options("adam")

        def step():
            torch.ops.acss.probe(params, grads, saved, lr, backend=backend)
            torch.ops.acss.step(
                params, grads, probe_grads, state, saved, "adam", lr, options, backend=backend
            )

        step()
        if captures:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for _ in range(3):
            lr *= 0.5
            grads[0].normal_()
            graph.replay() if captures else step()
        return params, state

    assert_same(run(True), run(False))


def test_a_probe_gets_the_same_dropout_masks_from_cudnn(backend):
    model, x = torch.nn.LSTM(5, 8, 2, dropout=0.5).cuda(), batches(1, device="cuda").float()
    rule = acss.Curvature(1e9, probe_every=2, normalize=False)
    optimizer = acss.SGD(model.parameters(), 1e-4, step_size=rule, backend=backend)
    for _ in range(5):
        optimizer.step(lambda: model(x)[0].square().mean().backward())
        assert optimizer.stats.ratio > 100  # other masks would give about 1


def test_one_ratio_over_the_cpu_and_a_gpu(backend):
    assert_one_right_step(*job("cuda", "cpu", "cuda"), None)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_devices_that_are_not_current(backend):
    assert_one_right_step(*job("cuda:1"), backend)
    assert_one_right_step(*job("cuda:1", "cuda:0"), backend)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_cases_for_the_sanitizer(backend, dtype):
    params = [torch.ones(size + 1, device="cuda", dtype=dtype)[1:] for size in (0, 1, 8193)]
    params += [torch.ones(size, device="cuda", dtype=dtype) for size in (7, 8192, 20_001)]
    optimizer = acss.Adam(params, lr=0.5, amsgrad=True, backend=backend)
    grads = [torch.ones_like(param) for param in params]
    optimizer.step(handing_over(optimizer, params, grads, [grad / 2 for grad in grads]))
    assert torch.cat(params).tolist() == pytest.approx([0.5] * 36_394, abs=0.01)

"""Runs scenarios on gloo ranks over loopback. Starting ranks takes seconds, so they run many."""

import os
import tempfile
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def on_ranks(size, scenarios):
    # The ranks are forked from a process that has done their slow imports once.
    parts = ("distributed.fsdp", "distributed.checkpoint", "distributed.tensor.parallel", "_dynamo")
    torch.multiprocessing.set_forkserver_preload(["pytest", *(f"torch.{part}" for part in parts)])
    with tempfile.TemporaryDirectory() as folder:
        arguments = size, f"file://{folder}/store", scenarios
        torch.multiprocessing.start_processes(_run_rank, arguments, size, start_method="forkserver")


def _run_rank(rank, size, store, scenarios):
    # What torchrun would set, for the frameworks to see.
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=120), size, rank)
    failures = []
    for scenario in scenarios:
        try:
            scenario()
        except (Exception, pytest.fail.Exception):
            failures.append(f"{scenario}\n{traceback.format_exc(-4)}")
    dist.barrier()
    dist.destroy_process_group()
    assert not failures, "\n".join(failures)

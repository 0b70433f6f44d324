"""Runs scenarios on gloo ranks over loopback. Starting ranks takes seconds, so they run many."""

import os
import tempfile
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def on_ranks(size, scenarios):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run_rank, (size, f"file://{folder}/store", scenarios), size)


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

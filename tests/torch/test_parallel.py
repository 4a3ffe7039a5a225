"""Threads, forked workers and several processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import fastrnn.torch
from tests.torch.module_pairs import append_gradients, assert_engine_ran, assert_same, make_module_pair, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:os.fork", "ignore:This DataLoader will create")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_pytorchs_thread_count_is_used_and_not_modified():
    """In a new process, since only the first threaded call starts the workers."""
    code = """if True:
        import torch, fastrnn.torch
        module, x = fastrnn.torch.LSTM(32, 64), torch.randn(50, 32, 32)
        for count in (3, 1, 2):
            torch.set_num_threads(count)
            y, _ = module(x)
            assert y.grad_fn.runner.prepared.config.options.threads == count
            y.sum().backward()
            assert torch.get_num_threads() == count
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_concurrent_calls_equal_serial_calls_bitwise(two_threads):
    module, _ = make_module_pair("LSTM", 3, 16)
    xs = [randn(T, 8, 3) for T in range(5, 300, 15)]

    def run(x):
        return append_gradients(module(x), module, x)

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(run, xs)), [run(x) for x in xs], tolerance=0)
    assert_engine_ran()


def test_forked_loader_workers_after_a_threaded_call(two_threads):
    module, xs = fastrnn.torch.LSTM(32, 64).requires_grad_(False), torch.randn(2, 50, 32, 32)
    expected = [module(x) for x in xs]

    def encode(x):
        fastrnn.torch.call_counts(reset=True)
        result = module(x)
        assert_engine_ran()
        return result

    loader = DataLoader(
        xs, batch_size=None, num_workers=2, collate_fn=encode, multiprocessing_context="fork", timeout=60
    )
    assert_same(list(loader), expected)


def test_distributed_gradients_equal_single_process_gradients(tmp_path):
    fastrnn_module, torch_module = make_module_pair("GRU", 3, 5, 2)
    x = randn(6, 4, 3)
    torch.save((fastrnn_module, x), tmp_path / "start.pt")
    code = """if True:
        import pathlib, sys, torch, fastrnn.torch
        directory, rank = pathlib.Path(sys.argv[1]), int(sys.argv[2])
        module, x = torch.load(directory / "start.pt", weights_only=False)
        store = (directory / "store").as_uri()
        torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        wrapped = torch.nn.parallel.DistributedDataParallel(module)
        for _ in range(2):  # the second step runs on rebuilt buckets
            wrapped.zero_grad()
            wrapped(x.chunk(2, dim=1)[rank])[0].square().mean().backward()
        assert fastrnn.torch.call_counts() == {"engine": 2}
        torch.save([parameter.grad for parameter in module.parameters()], directory / f"{rank}.pt")
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def run_rank(rank):
        subprocess.run([sys.executable, "-c", code, tmp_path, str(rank)], env=environment, check=True, timeout=90)
        return torch.load(tmp_path / f"{rank}.pt")

    with ThreadPoolExecutor(2) as pool:
        gradients = list(pool.map(run_rank, range(2)))
    assert_same(
        gradients, [torch.autograd.grad(torch_module(x)[0].square().mean(), list(torch_module.parameters()))] * 2
    )

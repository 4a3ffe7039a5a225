"""FSDP frees a module's weights after forward, and gathers them at other addresses for backward."""

import sys

import pytest
import torch

from tests import processes
from tests.torch.module_pairs import assert_same

SCRIPT = """
    import os, pathlib, torch, fastrnn.torch
    from torch import distributed, nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    directory, rank = pathlib.Path(os.environ["DIRECTORY"]), int(os.environ["RANK"])
    distributed.init_process_group("gloo", init_method=(directory / "store").as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    class Model(nn.Module):
        def __init__(self, library):
            super().__init__()
            self.lstm, self.gru = library.LSTM(3, 6, 2, bidirectional=True, dropout=0.3), library.GRU(12, 4)

        def forward(self, x):
            return self.gru(self.lstm(x)[0])[0].square().mean()

    def train(library):
        torch.manual_seed(0)
        model = Model(library).double()
        for module in model.lstm, model.gru, model:
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        torch.manual_seed(1 + rank)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(5, 2, 3, dtype=torch.float64)).backward()
            optimizer.step()
        return [parameter.full_tensor().detach() for parameter in model.parameters()]

    torch.save([train(fastrnn.torch), train(nn)], directory / f"{rank}.pt")
    assert fastrnn.torch.call_counts() == {"engine": 6}
    distributed.barrier()
    distributed.destroy_process_group()
"""


@pytest.mark.skipif(not torch.distributed.is_available() or sys.platform == "win32", reason="needs gloo on loopback")
@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this PyTorch has no FSDP on a CPU")
def test_fully_shard_trains_as_with_torch_nn(tmp_path):
    interface = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [processes.start(SCRIPT, DIRECTORY=tmp_path, RANK=rank, GLOO_SOCKET_IFNAME=interface) for rank in range(2)]
    try:
        for rank, process in enumerate(ranks):
            processes.finish(process)
            assert_same(*torch.load(tmp_path / f"{rank}.pt"))
    finally:
        for process in ranks:
            with process:
                process.kill()

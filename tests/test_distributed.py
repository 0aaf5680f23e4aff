"""Collectives, DDP, DTensor and FSDP: two gloo ranks on the host, one NCCL rank on a GPU."""

from pathlib import Path

import pytest

from processes import output


@pytest.mark.parametrize("name", ["ranks.py", "sharded_ranks.py"])
def test_ranks_stay_in_step(torch_device, name):
    backend, ranks = ("cpu", 2) if torch_device.type == "cpu" else ("torch", 1)
    launch = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    script = Path(__file__).with_name(name)
    printed = output(*launch, f"--nproc-per-node={ranks}", script, UNIGRAPH_BACKEND=backend)
    assert printed.count("is done") == ranks

import os
import socket
import subprocess
import sys

import pytest
import torch

import invfold
from tests.projection.problems import DISC

SCRIPT = """
import os
import torch
import invfold
from invfold.projection.toys import TOYS

rank = int(os.environ["RANK"])
# Each process sees estimates on one side only, so neither can learn the whole projection alone.
clean, estimates = TOYS["disc"].sets(1000, 0)
half = estimates[(estimates[:, 0] > 0) == bool(rank)]
invfold.train_projector(clean, half, steps=300, stages=3, checkpoint="run.safetensors").save(f"points{rank}")

blocks = torch.rand(16, 1, 4, 4, generator=torch.Generator().manual_seed(0))
images, noisy = blocks.kron(torch.ones(4, 4)), lambda x: x + torch.randn_like(x)
invfold.train_projector(images, estimate=noisy, minutes=0.02).save(f"images{rank}")
own = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.SiLU(), torch.nn.Linear(8, 1))
invfold.train_projector(clean, estimate=noisy, steps=5, critic=own)  # Its last bias gets no gradient.
unpaired = invfold.train_projector(images, images + 0.1 * torch.randn_like(images), steps=20)
unpaired.save(f"unpaired{rank}")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_train_one_projector(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*torchrun, f"--master-port={port}", "train.py"],
        cwd=tmp_path,
        env=environment,
        check=True,
        timeout=300,
    )

    twins = [(f"{name}0", f"{name}1") for name in ("points", "images", "unpaired")]
    for one, other in (*twins, ("points0", "run.safetensors")):
        first, second = invfold.load(tmp_path / one), invfold.load(tmp_path / other)
        assert first.stages and first.relaxation == second.relaxation
        torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    unseen, projector = DISC.sets(500, 1)[1], invfold.load(tmp_path / "points0")
    for side in (unseen[unseen[:, 0] > 1], unseen[unseen[:, 0] < -1]):
        assert DISC.distance_left(side, projector(side)) < 0.3

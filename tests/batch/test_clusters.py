"""Two solvers on 50 real CT slices. Killed and resumed, on Dask or on Slurm, the table is the same."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from invfold import Comparison, audit_dataset, write_array
from invfold.imaging.head import HEAD_CT, head_ct
from tests.batch.ct_solvers import FILE, PHYSICS, fbp, langevin
from tests.batch.solvers import CHEAP, OPTIONS, table

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.path.exists(HEAD_CT), reason="Needs Debian's invesalius-examples"),
]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As Dask's workers and Slurm's jobs have: the number of threads decides how sums are rounded."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
            patch.setenv(name, "1")
        yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, slices = tmp_path_factory.mktemp("head"), head_ct(PHYSICS.size)[:100:2]
    write_array(folder / "scan.h5", PHYSICS.measure(slices))
    write_array(folder / "truth.h5", slices)
    return folder


def in_python(data, out, **options):
    return audit_dataset([fbp, langevin], data / "scan.h5", out, truth=data / "truth.h5", **CHEAP | options)


def command(data, out):
    start = [sys.executable, "-m", "invfold", "audit", f"{FILE}:fbp", f"{FILE}:langevin", data / "scan.h5"]
    return [*start, "--truth", data / "truth.h5", "--axis", "0", "--keep", "0", "--out", out, *OPTIONS]


@pytest.fixture(scope="module")
def unbroken(data):
    comparison = in_python(data, data / "unbroken")
    assert len({record.amplification_db for record in comparison.records}) == 100 and not comparison.failures
    return table(data / "unbroken")


def test_killed_midway_and_resumed(data, unbroken, tmp_path):
    with subprocess.Popen(command(data, tmp_path)) as process:
        while process.poll() is None and len(list(tmp_path.glob("records/*/[!.]*"))) < 40:
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL and 0 < len(Comparison.load(tmp_path).failures) < 63
    subprocess.run(command(data, tmp_path), check=True, timeout=300)
    assert table(tmp_path) == unbroken


def test_dask(data, unbroken, tmp_path):
    distributed = pytest.importorskip("distributed")
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **loopback) as cluster,
        cluster.get_client() as dask,
    ):
        for _ in range(2):  # The second run resumes.
            in_python(data, tmp_path, executor=dask, jobs=4)
            assert table(tmp_path) == unbroken
            next(tmp_path.glob("records/*/*")).unlink()


def test_slurm(data, unbroken, tmp_path):
    pytest.importorskip("submitit")
    if not shutil.which("sbatch") or subprocess.run(["unshare", "--net", "--pid", "true"]).returncode:
        pytest.skip("Needs root and Debian's slurm-wlm")
    script, out = Path(__file__).parents[2] / "scripts" / "with_slurm.sh", tmp_path / "é run"
    options = ["--slurm", "--jobs", "2", "--sbatch", "partition=main", "--sbatch", "time=00:10:00"]
    subprocess.run(["timeout", "300", script, *command(data, out), *options], check=True)
    assert table(out) == unbroken
    assert len(list(out.glob("slurm/1_[01]_0_result.pkl"))) == 2  # One array of two jobs.

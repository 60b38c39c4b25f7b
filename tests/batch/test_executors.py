"""However the work is spread or broken off, the table is that of one unbroken local run."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from invfold import InvfoldError, audit_dataset, write_array
from invfold.batch.executors import _minutes
from tests.batch.solvers import CHEAP, FILE, OPTIONS, harsh, measurements, noisy, table

SOLVERS = [f"{FILE}:fatal", f"{FILE}:harsh"]
Y = measurements(5)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "y.npy"
    write_array(path, Y)
    return path


@pytest.fixture(scope="module")
def expected(stack):
    assert not audit_dataset(SOLVERS, stack, stack.parent / "local", **CHEAP).failures
    return table(stack.parent / "local")


def command(stack, out):
    start = [sys.executable, "-m", "invfold", "audit", *SOLVERS, str(stack), "--axis", "0", "--keep", "0"]
    return [*start, "--out", str(out), *OPTIONS]


def test_threads_do_not_disturb_each_other_s_seeds(stack, expected, tmp_path):
    with ThreadPoolExecutor(3) as threads:
        audit_dataset(SOLVERS, stack, tmp_path, executor=threads, **CHEAP)
    assert table(tmp_path) == expected


def test_a_job_carries_only_its_items_and_a_lost_one_is_reported(tmp_path):
    sizes = []

    class LosesTheFirst:
        def submit(self, task):
            sizes.append(len(pickle.dumps(task)))
            future = Future()
            future.set_result(task()) if len(sizes) > 1 else future.set_exception(OSError("node down"))
            return future

    data = torch.zeros(4, 50_000)[:, :6].copy_(Y[:4])
    with pytest.warns(UserWarning, match="2 of 4 audits failed.*node down"):
        audit_dataset(harsh, data, tmp_path, executor=LosesTheFirst(), jobs=2, **CHEAP)
    assert len(sizes) == 2 and max(sizes) < 10_000


def test_time_limits_are_read_as_sbatch_reads_them():
    limits = {"90": 90, "10:30": 11, "02:00:00": 120, "1-12": 2160, "1-0:30": 1470, "2-00:00:00": 2880}
    assert {text: _minutes(text) for text in limits} == limits
    with pytest.raises(InvfoldError, match="time limit"):
        _minutes("2h")


@pytest.mark.slow
def test_a_killed_run_resumes_and_tries_the_fatal_item_last(stack, expected, tmp_path):
    deadly = os.environ | {"DIE_AT": repr(float(Y[2, 0]))}
    for finished in (4, 9):
        assert subprocess.run(command(stack, tmp_path), env=deadly, timeout=120).returncode == -signal.SIGKILL
        assert sum('"error": ""' in path.read_text() for path in tmp_path.glob("records/*/*")) == finished
    audit_dataset(SOLVERS, stack, tmp_path, **CHEAP)
    assert table(tmp_path) == expected


@pytest.mark.slow
def test_dask(stack, expected, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **local) as cluster,
        cluster.get_client() as dask,
    ):
        solvers = {"fatal": lambda y: noisy(y), "harsh": harsh}
        for _ in range(2):
            audit_dataset(solvers, stack, tmp_path, executor=dask, jobs=4, **CHEAP)
            assert table(tmp_path) == expected
            next(tmp_path.glob("records/*/*")).unlink()


@pytest.mark.slow
def test_slurm(stack, expected, tmp_path):
    pytest.importorskip("submitit")
    if not shutil.which("sbatch") or subprocess.run(["unshare", "--net", "--pid", "true"]).returncode:
        pytest.skip("Needs root and Debian's slurm-wlm")
    script = Path(__file__).parents[2] / "scripts" / "with_slurm.sh"
    options = ["--slurm", "--jobs", "2", "--sbatch", "partition=main", "--sbatch", "time=00:10:00"]
    subprocess.run(["timeout", "180", script, *command(stack, tmp_path / "é run"), *options], check=True)
    assert table(tmp_path / "é run") == expected
    assert len(list(tmp_path.glob("é run/slurm/1_[01]_0_result.pkl"))) == 2  # One array of two jobs.

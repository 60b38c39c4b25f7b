"""However the work is spread or broken off, the table is that of one unbroken local run."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from invfold import InvfoldError, audit_dataset, write_array
from invfold.batch.executors import _minutes
from tests.batch.solvers import CHEAP, FILE, OPTIONS, harsh, measurements, table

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

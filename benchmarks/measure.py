"""Run each contender in a process of its own, so that none inherits another's heap or caches."""

import multiprocessing
import resource
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import workloads

from invfold.jacobian.kernels import keep_freed_memory

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["__main__"])


class Case(NamedTuple):
    name: str
    size: int
    device: str = "cpu"
    channels_last: bool = False

    def __str__(self):
        return f"{self.name} {self.size}"


class Run(NamedTuple):
    result: Any
    seconds: float
    peak_bytes: int


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(function, budget=1.0):
    function()
    times = []
    while len(times) < 3 or sum(times) < budget:
        began = clock()
        function()
        times.append(clock() - began)
    return statistics.median(times)


def best_of(rounds, *timers):
    """The least that each timer returns. They take turns, so that a slow spell of the machine hits all."""
    return np.min([[timer() for timer in timers] for _ in range(rounds)], axis=0)


def run(job, case, *args):
    """`job(solver, y, *args)`. Only imports and the building of the user's model are left off the clock."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(_measured, job, case, *args).result()


def _measured(job, case, *args):
    warnings.simplefilter("ignore")
    keep_freed_memory()  # invfold always does this, and it helps the peers as much.
    workload = workloads.build(case.name, case.size, case.device)
    solver, y, _ = workload.channels_last() if case.channels_last else workload
    before = torch.cuda.memory_allocated() if y.is_cuda else psutil.Process().memory_info().rss
    began = clock()
    result = job(solver, y, *args)
    seconds = clock() - began
    peak = torch.cuda.max_memory_allocated() if y.is_cuda else 1024 * resource.getrusage(0).ru_maxrss
    return Run(result, seconds, peak - before)

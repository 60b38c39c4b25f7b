"""Hand tasks to an executor and wait. Scheduling is the executor's business."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from invfold.errors import InvfoldError

_DEFAULT_MINUTES = 60


def slurm_executor(folder: Path, options: Sequence[str]) -> Any:
    """A submitit executor with `options` as sbatch's long options, such as `partition=gpu`."""
    try:
        import submitit
    except ImportError:
        raise InvfoldError("--slurm needs submitit. Run: pip install 'invfold[slurm]'") from None
    if not shutil.which("sbatch"):
        raise InvfoldError("There is no sbatch on this machine. Run on a Slurm login node, or drop --slurm.")
    pairs = (option.removeprefix("--").partition("=") for option in options)
    # submitit's own names have underscores; with the same spelling, the user's value replaces its default.
    given = {name.replace("-", "_"): value if equals else True for name, equals, value in pairs}
    executor = submitit.SlurmExecutor(folder.absolute())
    executor.update_parameters(
        job_name="invfold", time=_minutes(given.pop("time", _DEFAULT_MINUTES)), additional_parameters=given
    )
    return executor


def _minutes(text: Any) -> int:
    """submitit tells a time-out from a pre-emption by the limit in minutes."""
    days, _, clock = str(text).rpartition("-")
    try:
        parts = [int(part) for part in clock.split(":")]
        hours, minutes, seconds = [*parts, 0, 0][:3] if days or len(parts) == 3 else [0, *parts, 0][:3]
        return (int(days or 0) * 24 + hours) * 60 + minutes + (seconds > 0)
    except ValueError:
        raise InvfoldError(
            f"The time limit is {text!r}. Give minutes, or [days-]hours:minutes:seconds."
        ) from None


def run_tasks(executor: Any, tasks: Sequence[Callable[[], Any]], on_done: Callable[[int], Any]) -> list[Any]:
    """Each task's result, or the exception that ended it."""
    futures: list[Any] = []
    outcomes: dict[int, Any] = {}
    try:
        try:
            # Inside `batch`, submitit gathers the submissions into one job array.
            with getattr(executor, "batch", nullcontext)():
                futures.extend(executor.submit(task) for task in tasks)
        except Exception as error:
            raise InvfoldError(f"The executor refused the jobs: {error}. Check its options.") from error
        while len(outcomes) < len(futures):
            for index, future in enumerate(futures):
                if index not in outcomes and (not hasattr(future, "done") or future.done()):
                    outcomes[index] = _outcome(future)
                    on_done(index)
            time.sleep(0.1 * (len(outcomes) < len(futures)))
    finally:
        for index, future in enumerate(futures):
            if index not in outcomes:  # Ctrl-C should not leave hundreds of jobs in the queue.
                with suppress(Exception):
                    future.cancel()
    return [outcomes[index] for index in range(len(futures))]


def _outcome(future: Any) -> Any:
    try:
        return future.result()
    except Exception as error:
        return error

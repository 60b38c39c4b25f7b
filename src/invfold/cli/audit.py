"""`invfold audit`: one measurement or a whole data set."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from invfold.atomic import refuse_existing
from invfold.batch.importing import is_reference
from invfold.cli.checks import refuse_unwritable
from invfold.errors import InvfoldError


def _option(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, show_default=False)


def audit(
    solvers: Annotated[list[str], Argument(metavar="SOLVER...", help="Each as file.py:name or module:name.")],
    measurement: Annotated[
        str, Argument(help="A file; or a data set: a folder, a quoted pattern, or file.py:dataset.")
    ],
    out: Annotated[Path, _option("The folder for the results.", "DIR")],
    truth: Annotated[str | None, _option("The true image or images, to report accuracy.", "PATH")] = None,
    key: Annotated[str | None, _option("The measurement's name in its file or Dataset item.", "NAME")] = None,
    truth_key: Annotated[
        str | None, _option("The truth's name; alone, in the measurement's file.", "NAME")
    ] = None,
    axis: Annotated[int | None, _option("Each file is a stack of items along this axis.", "N")] = None,
    ndim: Annotated[
        int | None, _option("Pad y with leading axes: 4 gives deepinv's (1, C, H, W).", "N")
    ] = None,
    dtype: Annotated[str | None, _option("Convert y to this precision.", "float32|float64")] = None,
    device: Annotated[str | None, _option("Move y there, and a solver that is an nn.Module.", "NAME")] = None,
    snr_db: Annotated[
        list[float] | None, _option("An input SNR; repeat for more. Default: 50 and 70.", "DB")
    ] = None,
    mask: Annotated[
        str | None, _option("Perturb only where this file, or y, is not zero.", "PATH|nonzero")
    ] = None,
    mask_key: Annotated[str | None, _option("The mask's name in its file.", "NAME")] = None,
    noise_std: Annotated[str | None, _option("The noise level of y: a number, or a file.", "X|PATH")] = None,
    region: Annotated[Path | None, _option("Count only changes where this file is not zero.", "PATH")] = None,
    k: Annotated[int | None, Option("-k", metavar="N", help="How many singular values. Default: 5.")] = None,
    count: Annotated[int | None, _option("How many random samples. Default: 200.", "N")] = None,
    starts: Annotated[int | None, _option("Random starts of the attack. Default: 20.", "N")] = None,
    steps: Annotated[int | None, _option("Steps of the attack. Default: 20.", "N")] = None,
    grid: Annotated[
        int | None, _option("Points on each axis of the manifold's map. Default: 9.", "N")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of everything random.")] = 0,
    keep: Annotated[
        int, Option(metavar="N", help="Of a data set, save this many least stable audits whole.")
    ] = 3,
    slurm: Annotated[bool, Option("--slurm", help="Submit a Slurm job array, and wait for it.")] = False,
    sbatch: Annotated[
        list[str] | None, _option("For sbatch, such as partition=gpu; repeat.", "NAME=VALUE")
    ] = None,
    jobs: Annotated[int, Option(metavar="N", help="The most jobs in the array.")] = 100,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results in DIR.")] = False,
) -> None:
    """Audit solvers on a measurement or a data set.

    One solver and one file give DIR/audit.h5 and DIR/report.html. A data set, or several solvers,
    give DIR/results.csv and DIR/report.html; the same command again resumes the run.
    """
    if sbatch and not slurm:
        raise InvfoldError("--sbatch has no effect without --slurm. Give both, or neither.")
    refuse_unwritable(out)
    from invfold.files.arrays import read_array
    from invfold.files.collection import names_many

    many = axis is not None or is_reference(measurement) or names_many(Path(measurement))
    given: dict[str, Any] = {
        "snr_db": snr_db or None,
        "k": k,
        "count": count,
        "starts": starts,
        "steps": steps,
    }
    given |= {"grid": grid, "noise_std": noise_std and _number_or_array(noise_std)}
    if mask_key and not mask and many:
        raise InvfoldError("A data set has one mask. Name its file with --mask, or use --mask nonzero.")
    if mask or mask_key:
        given["mask"] = mask if mask == "nonzero" else read_array(mask or measurement, mask_key) != 0
    if region:
        given["region"] = read_array(region) != 0
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    layout: dict[str, Any] = {"ndim": ndim, "dtype": dtype, "device": device}

    data: dict[str, Any] = {
        "data": measurement,
        "truth": truth,
        "key": key,
        "truth_key": truth_key,
        "axis": axis,
    }
    if not many:
        y = read_array(measurement, key)
        x = read_array(truth or measurement, truth_key) if truth or truth_key else None
        if len(solvers) == 1 and not slurm:
            _audit_one(solvers[0], y, x, out, layout, settings | {"seed": seed}, overwrite)
            return
        data = {"data": [y], "truth": None if x is None else [x]}
    run = {"out": out, "keep": keep, "jobs": jobs, "seed": seed, "overwrite": overwrite}
    _audit_many(solvers, (sbatch or []) if slurm else None, data | layout | settings | run)


def _number_or_array(text: str) -> Any:
    from invfold.files.arrays import read_array

    try:
        return float(text)
    except ValueError:
        return read_array(text)


def _audit_one(
    reference: str, y: Any, truth: Any, out: Path, layout: Any, settings: Any, overwrite: bool
) -> None:
    from invfold.batch.importing import Reference
    from invfold.batch.inputs import Layout
    from invfold.batch.solvers import load_solver
    from invfold.batch.tasks import run_audit
    from invfold.report.summary import summary

    saved, page = out / "audit.h5", out / "report.html"
    for path in (saved, page):
        refuse_existing(path, overwrite)
    wanted, named = Layout(**layout), Reference.parse(reference)
    wanted.check_device()
    result = run_audit(load_solver(named, wanted.device), y, truth, wanted, settings)
    result.save(saved, overwrite)
    result.report(page, overwrite, title=f"Stability of {named.name}")
    print(f"{summary(result)}\n\nWrote {saved} and {page}.")


def _audit_many(solvers: list[str], sbatch: list[str] | None, arguments: dict[str, Any]) -> None:
    from invfold.batch.dataset import audit_dataset
    from invfold.batch.executors import slurm_executor

    out = arguments["out"]
    executor = None if sbatch is None else slurm_executor(out / "slurm", sbatch)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\d+ of \d+ audits failed")  # It becomes the error below.
        comparison = audit_dataset(solvers, executor=executor, **arguments)
    print(f"{comparison}\n\nWrote {out / 'results.csv'} and {out / 'report.html'}.")
    if failures := comparison.failures:
        first = failures[0]
        raise InvfoldError(
            f"{len(failures)} of {len(comparison.records)} audits failed; the same command retries them. "
            f"The first is {first.solver} on {first.item}: {first.error}"
        )

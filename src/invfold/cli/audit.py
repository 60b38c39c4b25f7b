"""`invfold audit`: one measurement or a whole data set."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from invfold.atomic import refuse_existing
from invfold.batch.importing import Reference, is_reference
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
    series: Annotated[
        bool, Option("--series", help="The folder is one DICOM volume, not a data set.")
    ] = False,
    ndim: Annotated[
        int | None, _option("Pad y with leading axes: 4 gives deepinv's (1, C, H, W).", "N")
    ] = None,
    dtype: Annotated[str | None, _option("Convert y to this precision.", "float32|float64")] = None,
    device: Annotated[str | None, _option("Move y there, and a solver that is an nn.Module.", "NAME")] = None,
    snr_db: Annotated[
        list[float] | None, _option("An input SNR; repeat for more. Default: 50 and 70.", "DB")
    ] = None,
    radius: Annotated[
        list[float] | None, _option("The perturbation's norm, in place of an SNR.", "X")
    ] = None,
    mask: Annotated[
        str | None, _option("Perturb only where this file, or y, is not zero.", "PATH|nonzero")
    ] = None,
    mask_key: Annotated[str | None, _option("Its name, as for --truth-key.", "NAME")] = None,
    noise_std: Annotated[str | None, _option("The noise level of y: a number, or a file.", "X|PATH")] = None,
    noise_std_key: Annotated[str | None, _option("Its name, as for --truth-key.", "NAME")] = None,
    region: Annotated[str | None, _option("Count only changes where this file is not zero.", "PATH")] = None,
    region_key: Annotated[str | None, _option("Its name, as for --truth-key.", "NAME")] = None,
    per_item: Annotated[
        list[str] | None, _option("That file is a stack, with one for each item.", "mask|noise-std|region")
    ] = None,
    quantity: Annotated[str | None, _option("Audit this function of the output.", "FILE.py:NAME")] = None,
    k: Annotated[int | None, Option("-k", metavar="N", help="How many singular values. Default: 5.")] = None,
    dim: Annotated[int | None, _option("The manifold's dimension. Default: 2.", "N")] = None,
    tol: Annotated[float | None, _option("The singular values' tolerance. Default: 0.001.", "X")] = None,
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

    On a data set, a file for --mask, --noise-std or --region serves every item. A folder, a pattern
    or a key alone gives each item its own.
    """
    if sbatch and not slurm:
        raise InvfoldError("--sbatch has no effect without --slurm. Give both, or neither.")
    if series and axis is not None:
        raise InvfoldError("--series reads one volume. For its slices, drop both --series and --axis.")
    refuse_unwritable(out)
    from invfold.files.arrays import read_array

    many = not series and (axis is not None or _names_data_set(measurement))
    questions = {
        "mask": (mask, mask_key),
        "noise_std": (noise_std, noise_std_key),
        "region": (region, region_key),
    }
    given: dict[str, Any] = {"snr_db": snr_db or None, "radius": radius or None, "quantity": quantity}
    given |= {"k": k, "dim": dim, "tol": tol, "count": count, "starts": starts, "steps": steps, "grid": grid}
    given |= _questions(questions, per_item or [], measurement, many)
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    layout: dict[str, Any] = {"ndim": ndim, "dtype": dtype, "device": device}

    data: dict[str, Any] = {"data": measurement, "key": key, "axis": axis}
    data |= {"truth": truth, "truth_key": truth_key}
    if not many:
        y = read_array(measurement, key)
        x = read_array(truth or measurement, truth_key) if truth or truth_key else None
        if len(solvers) == 1 and not slurm:
            settings |= {
                "truth": x,
                "seed": seed,
                "quantity": Reference.parse(quantity) if quantity else None,
            }
            _audit_one(solvers[0], y, out, layout, settings, overwrite)
            return
        data = {"data": [y], "truth": None if x is None else [x]}
    run = {"out": out, "keep": keep, "jobs": jobs, "seed": seed, "overwrite": overwrite}
    _audit_many(solvers, (sbatch or []) if slurm else None, data | layout | settings | run)


def _names_data_set(text: str) -> bool:
    from invfold.files.collection import names_many

    return is_reference(text) or names_many(Path(text))


def _questions(
    options: dict[str, tuple[str | None, str | None]], stacks: list[str], measurement: str, many: bool
) -> dict[str, Any]:
    """Keyword arguments for the mask, noise level and region, from the path and the key of each."""
    given = {name: pair for name, pair in options.items() if any(pair)}
    stacked = {name.replace("-", "_") for name in stacks}
    if stacked - given.keys() or (stacked and not many):
        raise InvfoldError(
            "--per-item needs a data set, and names one of --mask, --noise-std and --region. "
            "Use it as in: --axis 0 --region lesions.npy --per-item region."
        )
    arguments: dict[str, Any] = {}
    for name, (path, key) in given.items():
        if many and (not path or name in stacked or _names_data_set(path)):
            arguments.setdefault("per_item", {})[name] = path or None
            arguments.setdefault("per_item_keys", {})[name] = key
        else:
            arguments[name] = _shared(name, path or measurement, key)
    return arguments


def _shared(name: str, text: str, key: str | None) -> Any:
    from invfold.files.arrays import read_array

    if (name, text) == ("mask", "nonzero"):
        return text
    if name == "noise_std":
        with suppress(ValueError):
            return float(text)
    return read_array(text, key)


def _audit_one(reference: str, y: Any, out: Path, layout: Any, settings: Any, overwrite: bool) -> None:
    from invfold.batch.inputs import Layout
    from invfold.batch.solvers import load_solver
    from invfold.batch.tasks import run_audit
    from invfold.report.summary import summary

    saved, page = out / "audit.h5", out / "report.html"
    for path in (saved, page):
        refuse_existing(path, overwrite)
    wanted, named = Layout(**layout), Reference.parse(reference)
    wanted.check_device()
    result = run_audit(load_solver(named, wanted.device), y, wanted, settings)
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

"""`invfold train` and `invfold project`: adversarial projections on users' files."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from invfold.atomic import refuse_existing
from invfold.cli.checks import refuse_unusable, refuse_unwritable
from invfold.errors import InvfoldError

if TYPE_CHECKING:
    from torch import Tensor

    from invfold.files.collection import Collection
    from invfold.projection.projector import Projector

Key = Annotated[str | None, Option(metavar="NAME", help="The array's name, in files that hold several.")]
Axis = Annotated[int | None, Option(metavar="N", help="Each file is a stack of signals along this axis.")]
Device = Annotated[str, Option(metavar="NAME", help="A torch device, such as cuda.")]


def train(
    clean: Annotated[
        str, Argument(help="Clean signals: a stack in one file, a folder, or a quoted pattern.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The projector, such as projector.safetensors.")],
    estimates: Annotated[str | None, Argument(help="Unrelated reconstructions, given likewise.")] = None,
    estimate: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="In their place, a function that simulates them.")
    ] = None,
    minutes: Annotated[float | None, Option(metavar="X", help="The budget in time. Default: 10.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Or in steps, which is reproducible.")] = None,
    stages: Annotated[int | None, Option(metavar="N", help="How many critics to train.")] = None,
    rule: Annotated[str | None, Option(metavar="mean|sample|mixed", help="The step rule.")] = None,
    key: Key = None,
    estimates_key: Annotated[
        str | None, Option(metavar="NAME", help="The estimates' name, if another.")
    ] = None,
    axis: Axis = None,
    device: Device = "cpu",
    seed: Annotated[int, Option(metavar="N", help="The seed of everything random.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")] = False,
) -> None:
    """Train a projector from clean signals and estimates.

    Finished stages are kept in FILE.partial, and the same command again resumes from them.
    """
    if (estimates is None) == (estimate is None):
        raise InvfoldError("Give either a set of estimates or --estimate, and not both.")
    refuse_existing(out, overwrite)
    if out.is_dir():
        raise InvfoldError(f"{out} is a folder. Give a file name, such as projector.safetensors.")
    refuse_unwritable(out.parent)
    refuse_unusable(device)

    import torch

    from invfold.batch.importing import Reference
    from invfold.files.collection import open_collection
    from invfold.projection.team import Team
    from invfold.projection.training import train_projector

    partial = out.with_name(out.name + ".partial")
    options: dict[str, Any] = {
        "minutes": minutes,
        "steps": steps,
        "stages": stages,
        "rule": rule,
        "seed": seed,
    }
    projector = train_projector(
        open_collection(clean, key, axis),
        None if estimates is None else open_collection(estimates, estimates_key or key, axis),
        estimate=None if estimate is None else Reference.parse(estimate).load(),
        checkpoint=partial,
        device=device,
        **options,
    )
    if Team(torch.device(device)).rank == 0:
        projector.save(out, overwrite)
        partial.unlink(missing_ok=True)
        print(f"Saved {out}, with {len(projector.stages)} of {projector.record['finished']} stages kept.")


def project(
    projector: Annotated[Path, Argument(help="A file from `invfold train`.")],
    estimates: Annotated[str, Argument(help="One signal, a stack, a folder, or a quoted pattern.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")],
    key: Key = None,
    axis: Axis = None,
    device: Device = "cpu",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files in DIR of the same names.")] = False,
) -> None:
    """Project estimates, and write each file into DIR with its own name, format and units."""
    refuse_unwritable(out)
    refuse_unusable(device)

    from invfold.files.weights import load_projector

    model = load_projector(projector).to(device)
    signals = _open_signals(Path(estimates), key, axis, len(model.shape))
    written = signals.write(out, _projections(model, signals), overwrite)
    print(f"Projected {len(signals)} signals into {written[0] if len(written) == 1 else out}")


def _open_signals(path: Path, key: str | None, axis: int | None, dimensions: int) -> "Collection":
    """The projector's shape tells whether a lone file is one signal or a stack of them."""
    from invfold.files.arrays import open_stored
    from invfold.files.collection import Collection, names_many, open_collection

    if axis is None and not names_many(path) and len(open_stored(path, key).shape) <= dimensions:
        return Collection([path.absolute()], key, None)
    return open_collection(path, key, axis)


def _projections(projector: "Projector", signals: "Collection") -> Iterator["Tensor"]:
    import torch

    from invfold.projection.samples import real_tensor

    # Short vectors go many at a time; images are large enough to go alone, and may differ in size.
    count = max(1, 2**14 // torch.Size(projector.shape).numel()) if len(signals.files) == 1 else 1
    for first in range(0, len(signals), count):
        batch = real_tensor(torch.stack(signals[first : first + count]), signals.names[first])
        finite = batch.isfinite().reshape(len(batch), -1).all(1)
        if not finite.all():
            name = signals.names[first + int(finite.int().argmin())]
            raise InvfoldError(f"{name} holds NaN or infinity. Repair it.")
        try:
            with torch.no_grad():
                projected = projector(batch)
        except InvfoldError as error:
            raise InvfoldError(
                f"{signals.names[first]} has shape {tuple(batch.shape[1:])}, but the projector was trained "
                f"on {projector.shape}. Give signals of that kind, or split stacks with --axis."
            ) from error
        yield from projected

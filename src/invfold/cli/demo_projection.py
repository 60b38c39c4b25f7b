"""`invfold demo toy` and `invfold demo ct`: the experiments of the adversarial projections paper."""

from pathlib import Path
from typing import Annotated

from typer import Option

from invfold.atomic import atomic_path, refuse_existing
from invfold.cli.checks import refuse_unwritable
from invfold.errors import InvfoldError

Overwrite = Annotated[bool, Option("--overwrite", help="Replace the files if they exist.")]


def toy(
    out: Annotated[Path, Option(help="The folder for toy.gif and toy.png.")] = Path("invfold-demo"),
    shape: Annotated[str, Option(metavar="half-circle|disc", help="The clean set.")] = "half-circle",
    steps: Annotated[int, Option(min=8, help="The training budget, in optimiser steps.")] = 4000,
    seed: Annotated[int, Option(min=0, max=2**31, help="The seed of everything random.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Animate a cloud of points, not trained on, as it flows onto a curve."""
    if shape not in ("half-circle", "disc"):
        raise InvfoldError(f"There is no shape '{shape}'. Choose half-circle or disc.")
    animation, picture = _targets(out, ["toy.gif", "toy.png"], overwrite)

    from invfold.projection.toys import TOYS
    from invfold.projection.training import train_projector
    from invfold.report.projection import write_flow

    problem = TOYS[shape]
    clean, estimates = problem.sets(2000, seed)
    _, unseen = problem.sets(400, seed + 1)
    path = train_projector(clean, estimates, steps=steps, seed=seed).trajectory(unseen)
    write_flow(clean, path, animation, picture, overwrite)
    left = problem.distance_left(unseen, path[-1])
    print(f"On unseen points, {left:.1%} of the way to the exact projection is left.")
    print(f"Open {animation}")


def ct(
    out: Annotated[Path, Option(help="The folder for ct.md and ct.png.")] = Path("invfold-demo"),
    minutes: Annotated[float, Option(help="The budget of each of the four trainings.")] = 0.75,
    head: Annotated[bool, Option("--head", help="Use the head CT of Debian's invesalius-examples.")] = False,
    count: Annotated[int, Option(min=8, max=20_000, help="How many ellipse images a side.")] = 500,
    size: Annotated[int, Option(min=16, max=512, help="The side of the images, in pixels.")] = 128,
    overwrite: Overwrite = False,
) -> None:
    """Compare FBP, TV, the adversarial regulariser and projection on 30-view CT."""
    table, picture = _targets(out, ["ct.md", "ct.png"], overwrite)

    from invfold.imaging.ct_comparison import HEADER, compare_ct
    from invfold.imaging.ct_data import ellipse_data, head_data
    from invfold.projection.budget import Budget
    from invfold.report.projection import write_gallery

    Budget.of(minutes, None)  # Refuses a bad budget before the baselines run.
    data = head_data(size) if head else ellipse_data(count, min(count, 64), size)
    lines = [f"{data.name}: {len(data.test)} test images, {size}x{size}, 30 views, 2.5% noise.\n", HEADER]
    print(*lines, sep="\n", flush=True)
    pictures = {}
    for row in compare_ct(data, minutes, full=False):
        print(row, flush=True)
        lines.append(str(row))
        pictures[row.caption] = row.images
    with atomic_path(table, overwrite) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
    write_gallery(data.test, pictures, picture, overwrite)
    print(f"\nSaved {table}. Open {picture}")


def _targets(folder: Path, names: list[str], overwrite: bool) -> list[Path]:
    for name in names:
        refuse_existing(folder / name, overwrite)
    refuse_unwritable(folder)
    return [folder / name for name in names]

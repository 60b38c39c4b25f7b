"""`invfold demo`: the deblurring experiment of the instability manifold paper."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from invfold.atomic import refuse_existing
from invfold.cli.checks import refuse_unusable, refuse_unwritable
from invfold.errors import InvfoldError

if TYPE_CHECKING:
    from torch import Tensor

LUMA = (0.2125, 0.7154, 0.0721)  # The grey of the denoiser's training images.


def demo(
    context: typer.Context,
    out: Annotated[Path, Option(help="The folder for audit.h5 and report.html.")] = Path("invfold-demo"),
    denoiser: Annotated[
        str,
        Option(help="'bundled' (a narrow DRUNet), 'pretrained' (deepinv's: wants a GPU), or a weights file."),
    ] = "bundled",
    image: Annotated[Path | None, Option(help="Your own photograph. It is made grey and square.")] = None,
    size: Annotated[int, Option(help="The side of the image, in pixels.")] = 128,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the noise and the audit.")] = 0,
    device: Annotated[str, Option(help="A torch device, such as cuda.")] = "cpu",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the files if they exist.")] = False,
) -> None:
    """Blur a photograph, restore it with a plug-and-play solver, and audit that solver."""
    if command := context.invoked_subcommand:
        sources = {name: context.get_parameter_source(name) for name in context.params}
        if given := [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]:
            raise InvfoldError(f"--{given[0]} came before '{command}', which would ignore it. Put it after.")
        return
    saved, page = out / "audit.h5", out / "report.html"
    for path in (saved, page):
        refuse_existing(path, overwrite)
    refuse_unwritable(out)
    refuse_unusable(device)

    import invfold
    from invfold.imaging.deblurring import deblurring_problem, tuned_wiener
    from invfold.report.html import decibels
    from invfold.report.summary import summary

    photograph = None if image is None else _read_grey(image)
    problem = deblurring_problem(size, denoiser, image=photograph, seed=seed, device=device)
    name = "camera" if image is None else image.name
    print(f"Deblurring {name} at {size}x{size}, with HQS and the denoiser '{denoiser}'.", flush=True)
    audit = invfold.audit(problem.solver, problem.y, snr_db=(50, 70), truth=problem.truth, seed=seed)
    audit = replace(audit, settings={**audit.settings, "image": name, "denoiser": Path(denoiser).name})
    audit.save(saved, overwrite)
    audit.report(page, overwrite, "Stability audit: deblurring with plug-and-play HQS")

    blurred = _psnr(problem.y, problem.truth)
    wiener = _psnr(tuned_wiener(problem.y, problem.physics, problem.truth), problem.truth)
    print(f"\n{summary(audit)}")
    print(f"PSNR of a Wiener filter tuned on the truth: {decibels(wiener)}; of y: {decibels(blurred)}")
    print(f"\nSaved {saved}. Open {page}")


def _read_grey(path: Path) -> "Tensor":
    from invfold.files.arrays import read_array

    image = read_array(path)
    if image.ndim == 3 and len(image) == 3 and not image.is_complex():
        # Rounding must not lift white above 1.
        image = (image.movedim(0, -1) @ image.new_tensor(LUMA)).clamp(max=float(image.max()))
    return image


def _psnr(estimate: "Tensor", truth: "Tensor") -> float:
    return float(10 * ((truth.max() - truth.min()) ** 2 / (estimate - truth).square().mean()).log10())

"""Does unpaired training ever do harm?  python benchmarks/projector_damage.py

Trains on many kinds of damage, several of which the surrogate cannot imitate, and on sets that show different
things. Prints the table of docs/projection-results.md.
"""

import argparse
import io
import warnings

import numpy as np
import skimage
import torch
import torch.nn.functional as F
from PIL import Image

import invfold
from invfold.imaging import FBP, TV, ParallelBeam, ellipses

PHOTOS = "camera coffee astronaut coins brick grass chelsea rocket immunohistochemistry text gravel".split()  # noqa: SIM905


def tiles(names):
    """The photographs, cut into 64x64 tiles that do not overlap, and shuffled."""
    photos = [skimage.util.img_as_float32(getattr(skimage.data, name)()) for name in names]
    greys = [torch.tensor(photo if photo.ndim == 2 else photo.mean(2)) for photo in photos]
    cut = torch.cat([grey.unfold(0, 64, 64).unfold(1, 64, 64).reshape(-1, 1, 64, 64) for grey in greys])
    return cut[torch.randperm(len(cut))]


def noise(deviation):
    return lambda x: x + deviation * torch.randn_like(x)


def blur(height, width):
    return lambda x: F.avg_pool2d(
        F.pad(x, [width // 2] * 2 + [height // 2] * 2, "reflect"), (height, width), 1
    )


def enlarged(images):
    return F.interpolate(F.avg_pool2d(images, 2), scale_factor=2, mode="bicubic")


def median(images):
    return F.pad(images, [1] * 4, "reflect").unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2).median(-1).values


def jpeg(images):
    decoded = []
    for image in images:
        file = io.BytesIO()
        Image.fromarray((255 * image[0]).round().byte().numpy()).save(file, "JPEG", quality=15)
        decoded.append(np.array(Image.open(file)))
    return torch.tensor(np.stack(decoded))[:, None] / 255


def scan(solver, angles):
    physics = ParallelBeam(128, angles)
    return lambda x: torch.cat([solver(y, physics) for y in physics.measure(x, seed=None).split(32)])


def cases():
    phantoms, mixed = ellipses(560, seed=301).split([400, 160]), tiles(PHOTOS).chunk(2)
    yield "Ellipses", "FBP from 30 views", phantoms, scan(FBP(0.5), 30)
    yield "Ellipses", "TV from 120 degrees", phantoms, scan(TV(2e-3), torch.linspace(0, 2.1, 40))
    yield "Ellipses", "motion blur, 7 pixels", phantoms, blur(1, 7)
    yield "Ellipses", "JPEG, quality 15", phantoms, jpeg
    spoils = {
        "noise, 0.05": noise(0.05),
        "noise, 0.005": noise(0.005),
        "blur, 3x3": blur(3, 3),
        "halved, then enlarged": enlarged,
        "median, 3x3": median,
        "JPEG, quality 15": jpeg,
    }
    apart = tiles(PHOTOS[:6]), tiles(PHOTOS[6:])
    for name, sets in (("Tiles of the same photographs", mixed), ("Tiles of different photographs", apart)):
        for damage, spoil in spoils.items():
            yield name, damage, sets, spoil


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "This projector changes nothing")
    print(
        "| The two sets | Damage | Unexplained | Relaxation | PSNR before (dB) | Gain (dB) |\n"
        + "|---" * 6
        + "|"
    )
    for name, damage, (clean, hidden), spoil in cases():
        spoilt, truth = spoil(hidden), hidden[:32]
        projector = invfold.train_projector(clean, spoilt[32:], steps=steps, progress=False)
        start, end = (
            -10 * (u - truth).square().mean().log10() for u in (spoilt[:32], projector(spoilt[:32]))
        )
        before, after = projector.record["mismatch"]
        trust = f"{after / before:.0%} | {projector.relaxation:.2f}"
        print(f"| {name} | {damage} | {trust} | {start:.1f} | {end - start:+.2f} |", flush=True)


if __name__ == "__main__":
    main()

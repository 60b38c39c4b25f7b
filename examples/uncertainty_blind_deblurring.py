"""Images and blurs that explain one photograph:  python examples/uncertainty_blind_deblurring.py --out DIR

The unknowns are the image and the two widths of a Gaussian blur. The data are the blurred photograph and
a small multiple of the image, which stands for a prior: without it, fine detail that no blur lets through
could grow freely. A harsher image under a wider blur fits as well as a softer one under a narrower blur.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import invfold
from invfold.imaging import deblurring_problem

NOISE, PRIOR, WIDTHS = 0.001, 0.02, (1.5, 1.5)


def blur(image, log_widths):
    rows = torch.fft.fftfreq(image.shape[0])[:, None] * log_widths[0].exp()
    columns = torch.fft.rfftfreq(image.shape[1]) * log_widths[1].exp()
    transfer = torch.exp(-2 * torch.pi**2 * (rows**2 + columns**2))
    return torch.fft.irfft2(torch.fft.rfft2(image) * transfer, image.shape)


def forward(x):
    return blur(x["image"], x["log_widths"]), PRIOR * x["image"]


def draw(manifold, path):
    """The estimate and four points of the edge, where the blur is narrowest and widest each way."""
    images, log_widths = manifold.points["image"], manifold.points["log_widths"]
    chosen = [manifold.distances.norm(dim=1).argmin(), *log_widths.argmin(0), *log_widths.argmax(0)]
    point = torch.zeros(17, 17)
    point[8, 8] = 1
    figure = Figure((10, 6.3), layout="constrained")
    grid = figure.subplots(3, len(chosen), subplot_kw={"xticks": [], "yticks": []})
    for column, index in zip(grid.T, chosen, strict=True):
        column[0].imshow(images[index], cmap="gray", vmin=0, vmax=1)
        column[1].imshow(blur(point, log_widths[index]), cmap="inferno")
        column[2].imshow(blur(images[index], log_widths[index]), cmap="gray", vmin=0, vmax=1)
        column[0].set_title(f"Misfit {manifold.misfits[index]:.3f}")
    grid[0, 0].set_title("The estimate")
    for axes, name in zip(grid[:, 0], ("Image", "Blur, enlarged", "Photograph"), strict=True):
        axes.set_ylabel(name, fontsize=12)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("uncertainty-blind-deblurring"))
    parser.add_argument("--quick", action="store_true", help="a small image and fewer points")
    arguments = parser.parse_args()
    size, steps = (32, 2) if arguments.quick else (128, 8)

    x = {"image": deblurring_problem(size).truth[0, 0], "log_widths": torch.tensor(WIDTHS).log()}
    # A small unit for the widths makes changes of the blur the directions that the data fix least.
    scale = {"image": 1, "log_widths": 0.2 / size}
    # A width can shrink for ever, so stop where its logarithm has moved by about 2.
    manifold = invfold.uncertainty_manifold(
        forward, x, dim=2, radius=NOISE * size, scale=scale, steps=steps, cap=10 * size
    )
    widths = manifold.points["log_widths"].exp()
    print(f"Blurs from {widths.min():.2f} to {widths.max():.2f} pixels wide fit the photograph.")
    manifold.report(arguments.out / "report.html", title="Blind deblurring")
    draw(manifold, arguments.out / "pairs.png")
    print(f"Open report.html and pairs.png in {arguments.out}")


if __name__ == "__main__":
    main()

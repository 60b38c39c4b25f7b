"""Pictures of adversarial projections: a flowing cloud of points, and reconstructions side by side."""

import numpy as np
import torch
from matplotlib.animation import PillowWriter
from matplotlib.collections import LineCollection
from torch import Tensor

from invfold.atomic import PathLike, atomic_path
from invfold.report.style import BLUE, GREY, ORANGE, WIDTH, default_style, new_figure, set_title, style_chart

_FRAMES_A_STAGE, _PAUSE = 4, 8


def write_flow(clean: Tensor, path: Tensor, animation: PathLike, picture: PathLike, overwrite: bool) -> None:
    """Animate a trajectory of points in the plane, (iterates, n, 2), and draw its end with the trails."""
    with default_style():
        figure = new_figure(5.5, 4)
        axes = figure.subplots()
        axes.set_aspect("equal")
        style_chart(axes)
        axes.scatter(clean[:, 0], clean[:, 1], s=10, color=ORANGE, linewidths=0, label="clean samples")
        cloud = axes.scatter(
            path[0, :, 0], path[0, :, 1], s=6, color=BLUE, linewidths=0, label="unseen estimates", zorder=3
        )
        figure.legend(loc="outside lower center", ncols=2, frameon=False, markerscale=2)
        set_title(axes, "Stage 0")
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # Laying each frame out again is slow, and makes it jitter.

        last, writer = len(path) - 1, PillowWriter(fps=12)
        times = np.clip(np.arange(-_PAUSE, last * _FRAMES_A_STAGE + _PAUSE) / _FRAMES_A_STAGE, 0, last)
        with atomic_path(animation, overwrite) as draft, writer.saving(figure, str(draft), dpi=90):
            for moment in times:
                before, after = int(np.floor(moment)), int(np.ceil(moment))
                cloud.set_offsets(torch.lerp(path[before], path[after], float(moment - before)).numpy())
                set_title(axes, f"Stage {after} of {last}")
                writer.grab_frame()
        axes.add_collection(
            LineCollection(list(path.transpose(0, 1).numpy()), colors=GREY, linewidths=0.4, zorder=0)
        )
        with atomic_path(picture, overwrite) as draft:
            figure.savefig(draft, dpi=120)


def write_gallery(truth: Tensor, methods: dict[str, Tensor], picture: PathLike, overwrite: bool) -> None:
    """The first test image by each method, with its PSNR. Images are (n, 1, height, width) in [0, 1]."""
    with default_style():
        panels = {"Truth": truth} | methods
        rows = (len(panels) + 3) // 4
        figure = new_figure(WIDTH, 3.05 * rows)
        grid = figure.subplots(rows, 4).ravel()
        low, high = truth[0].quantile(torch.tensor([0.005, 0.995])).tolist()
        for axes in grid:
            axes.set_axis_off()
        for axes, (name, images) in zip(grid, panels.items(), strict=False):
            axes.imshow(images[0, 0].numpy(), cmap="gray", vmin=low, vmax=high, interpolation="nearest")
            psnr = -10 * (images[0] - truth[0]).square().mean().log10()
            set_title(axes, name if images is truth else f"{name}\n{psnr:.2f} dB")
        with atomic_path(picture, overwrite) as draft:
            figure.savefig(draft, dpi=100)

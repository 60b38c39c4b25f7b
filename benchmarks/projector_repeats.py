"""What a projector does to its own output:  python benchmarks/projector_repeats.py"""

import torch
from deepinv.loss.metric import PSNR

import invfold
from invfold.imaging import TV, ParallelBeam, ellipse_data
from invfold.projection import projected_gradient

TUNED_WEIGHT = 2.4e-3  # As ct_table.py finds it.


def main():
    data, physics = ellipse_data(count=500, test=32), ParallelBeam(128, 30)
    tv = lambda scans: torch.cat([TV(TUNED_WEIGHT)(y, physics) for y in scans.split(32)])
    projector = invfold.train_projector(data.clean, tv(physics.measure(data.scanned, seed=1)), steps=4000)

    y = physics.measure(data.test, seed=3)
    psnr = lambda images: PSNR()(images, data.test).mean().item()
    start = images = tv(y)
    gain = lambda images: f"{psnr(images) - psnr(start):+.2f} dB"
    print("| Method | Gain |\n|---|---|")
    with torch.no_grad():
        for count in (1, 2, 3):
            images = projector(images)
            print(f"| `{'P(' * count}u{')' * count}` | {gain(images)} |")
        for count in (10, 20):
            images = projected_gradient(projector, y, physics, start, count)
            print(f"| `projected_gradient`, {count} iterations | {gain(images)} |")
        print(f"\nClean phantoms come out at {psnr(projector(data.test)):.1f} dB.")


if __name__ == "__main__":
    main()

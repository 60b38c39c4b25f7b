"""What a projector's accuracy costs in stability:  python examples/audit_projector.py --out DIR

Trains a projector on unpaired ellipse images and TV reconstructions, then audits TV with and without it.
"""

import argparse
from pathlib import Path

import torch

import invfold
from invfold.imaging import TV, ParallelBeam, ellipses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("audit-projector"))
    parser.add_argument("--quick", action="store_true", help="small images, little training, a light audit")
    arguments = parser.parse_args()
    size, count, steps, iterations = (32, 256, 200, 30) if arguments.quick else (128, 500, 4000, 100)
    effort = {"k": 3, "count": 8, "starts": 1, "steps": 4, "grid": 3} if arguments.quick else {}

    physics = ParallelBeam(size, 30)
    tv = lambda y: TV(1e-3 if arguments.quick else 2.3e-3, iterations)(y, physics)
    scans = physics.measure(ellipses(count, size, seed=1))
    estimates = torch.cat([tv(batch) for batch in scans.split(32)])
    projector = invfold.train_projector(ellipses(count, size, seed=2), estimates, steps=steps)

    truth = ellipses(1, size, seed=3)
    y = physics.measure(truth, seed=3)
    print("| Solver | PSNR (dB) | Largest singular value | Attack's gain at 50 dB | PSNR under attack (dB) |")
    print("|---" * 5 + "|")
    for name, solver in (("tv", tv), ("tv-projected", lambda y: projector(tv(y)))):
        audit = invfold.audit(solver, y, snr_db=50, truth=truth, **effort)
        audit.report(arguments.out / f"{name}.html", overwrite=True, title=f"Stability audit: {name}")
        (level,) = audit.levels
        print(
            f"| {name} | {audit.psnr_db:.2f} | {audit.spectrum.values[0]:.1f} | {level.attack.gain:.1f} "
            f"| {level.attacked_psnr_db:.2f} |"
        )
    print(f"Open the two reports in {arguments.out}")


if __name__ == "__main__":
    main()

"""Audit deepinv's stock DPIR on motion blur. DPIR runs under no_grad, where autograd sees a zero Jacobian.

It downloads deepinv's pretrained DRUNet. Offline, or for a short run, pass --weights bundled.
"""

import argparse
from pathlib import Path

import deepinv

import invfold
from invfold.imaging import deblurring_problem, load_drunet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a small image, and by default the bundled DRUNet")
parser.add_argument("--out", type=Path, default=Path("."), help="the folder for the report")
parser.add_argument("--weights", help='"pretrained" (the default), "bundled" or a DRUNet file')
options = parser.parse_args()
weights = options.weights or ("bundled" if options.quick else "pretrained")
print("DRUNet weights:", weights)

problem = deblurring_problem(32 if options.quick else 128)
y, physics = problem.y, problem.physics
model = deepinv.optim.DPIR(sigma=problem.noise_std, denoiser=load_drunet(weights))

audit = invfold.audit(lambda y: model(y, physics), y, snr_db=50, truth=problem.truth)
print(audit.finding)
audit.report(
    options.out / "dpir.html", overwrite=True, title=f"DPIR on motion blur ({Path(weights).name} DRUNet)"
)

"""Train an FBP + U-Net on a real head CT with few views, and audit it beside FBP alone.

The scan comes with Debian's invesalius-examples.
"""

import argparse
from pathlib import Path

import deepinv
import torch

import invfold
from invfold.imaging import FBP, ParallelBeam, head_ct

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="small slices and little training")
parser.add_argument("--out", type=Path, default=Path("."), help="the folder for the report")
options = parser.parse_args()
size, views, steps = (32, 12, 150) if options.quick else (96, 30, 600)

torch.manual_seed(0)
slices = head_ct(size)
# Neighbouring slices look alike, so ten on each side of the audited one stay out of training.
truth, training = slices[50:51], torch.cat([slices[:40], slices[61:]])
physics, fbp = ParallelBeam(size, views), FBP()
unet = deepinv.models.UNet(scales=3, channels_per_scale=(8, 16, 32))

optimizer = torch.optim.Adam(unet.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
for _ in range(steps):
    clean = training[torch.randint(len(training), (4,))]
    loss = (unet(fbp(physics.measure(clean, seed=None), physics)) - clean).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
unet.eval()

y = physics.measure(truth)
print("FBP:", invfold.audit(lambda y: fbp(y, physics), y, snr_db=40, truth=truth).finding)
audit = invfold.audit(lambda y: unet(fbp(y, physics)), y, snr_db=40, truth=truth)
print("FBP + U-Net:", audit.finding)
audit.report(
    options.out / "ct_unet.html", overwrite=True, title=f"FBP + U-Net on a head CT with {views} views"
)

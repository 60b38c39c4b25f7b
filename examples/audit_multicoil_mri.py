"""Train a variational network on simulated four-coil MRI, and audit it on the measured lines of k-space."""

import argparse
from functools import partial
from pathlib import Path

import deepinv
import torch

import invfold
from invfold.imaging import ellipses

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="small images and little training")
parser.add_argument("--out", type=Path, default=Path("."), help="the folder for the report")
options = parser.parse_args()
size, steps = (32, 60) if options.quick else (64, 600)

torch.manual_seed(0)
axis = torch.linspace(-1, 1, size)
# Every third line and the centre of k-space, seen by a coil on each side of the image.
mask = ((torch.arange(size) % 3 == 0) | (axis.abs() < 0.12)).float().expand(size, size)
offsets = torch.complex(axis, axis[:, None]) - torch.tensor([1.5, 1.5j, -1.5, -1.5j])[:, None, None]
coils = 1 / offsets
physics = deepinv.physics.MultiCoilMRI(mask, (coils / coils.norm(dim=0))[None], (size, size))


def measure(images):
    """k-space as (batch, real and imaginary, coil, height, width), with zeros where nothing was measured."""
    kspace = physics.A(torch.cat([images, torch.zeros_like(images)], 1))
    return kspace + 0.01 * mask * torch.randn_like(kspace)


def solver(kspace):
    return network(kspace, physics).norm(dim=1, keepdim=True)


# Each cascade subtracts what this network returns, so it must have no skip connection.
convolution = partial(torch.nn.Conv2d, kernel_size=3, padding=1)
artefacts = torch.nn.Sequential(
    convolution(2, 16), torch.nn.ReLU(), convolution(16, 16), torch.nn.ReLU(), convolution(16, 2)
)
network = deepinv.models.VarNet(artefacts, num_cascades=4)
training, truth = ellipses(256, size, seed=0), ellipses(1, size, seed=1)
optimizer = torch.optim.Adam(network.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
for _ in range(steps):
    clean = training[torch.randint(len(training), (4,))]
    loss = (solver(measure(clean)) - clean).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
network.eval()

kspace = measure(truth)
zero_filled = physics.A_adjoint(kspace).norm(dim=1, keepdim=True)
print(f"Zero-filled PSNR: {-10 * (zero_filled - truth).square().mean().log10():.1f} dB")
audit = invfold.audit(solver, kspace, snr_db=40, mask=mask, truth=truth)
print(audit.finding)
audit.report(
    options.out / "multicoil_mri.html", overwrite=True, title="A variational network on four-coil MRI"
)

"""Train the narrow grey DRUNet that ships with invfold, on images that ship with scikit-image.

    python scripts/train_drunet.py --out drunet.safetensors

The demo's photograph (camera) is left out, and so is the one that validates (coffee).
"""

import argparse
import math
import time

import torch
from deepinv.models import DRUNet
from safetensors.torch import save
from skimage import color, data, transform, util
from torch import Tensor

from invfold.atomic import atomic_path, refuse_existing
from invfold.imaging.denoisers import FORMAT

# How often each image is drawn: scenes with edges count for more than textures and flat fields.
IMAGES = {
    "astronaut": 8, "rocket": 3, "chelsea": 3, "coins": 3, "text": 1, "brick": 1, "grass": 1, "gravel": 1,
    "immunohistochemistry": 1, "hubble_deep_field": 1, "retina": 1, "cell": 1, "clock": 1,
}  # fmt: skip
SCALES = (1.0, 0.7, 0.5, 0.35, 0.25)
BATCH, PATCH, MAX_NOISE, RATE = 8, 48, 55 / 255, 1.5e-3


def grey(name: str, scale: float) -> Tensor:
    image = util.img_as_float(getattr(data, name)())
    image = color.rgb2gray(image) if image.ndim == 3 else image
    return torch.from_numpy(transform.rescale(image, scale, anti_aliasing=scale < 1)).float()


def clean_batch(images: list[Tensor], weights: Tensor) -> Tensor:
    """Random patches, turned, mirrored, inverted and changed in contrast: there are few images."""
    patches = []
    for index in torch.multinomial(weights, BATCH, replacement=True).tolist():
        image = images[index]
        top, left, turn, mirror = torch.rand(4).tolist()
        top, left = int(top * (image.shape[0] - PATCH)), int(left * (image.shape[1] - PATCH))
        patch = image[top : top + PATCH, left : left + PATCH].rot90(int(4 * turn))
        patches.append(patch.flip(0) if mirror < 0.5 else patch)
    batch = torch.stack(patches)[:, None]
    contrast, shift, invert = torch.rand(3, BATCH, 1, 1, 1)
    mean = batch.mean((2, 3), keepdim=True)
    batch = ((batch - mean) * (0.6 + contrast) + mean + 0.3 * (shift - 0.5)).clamp(0, 1)
    return torch.where(invert < 0.5, 1 - batch, batch)


def initial_network() -> DRUNet:
    """DRUNet has no skip from input to output. Starting near the identity saves learning one."""
    network = DRUNet(1, 1, nc=(16, 32, 48, 64), nb=1, pretrained=None)
    with torch.no_grad():
        for name, weight in network.named_parameters():
            torch.nn.init.orthogonal_(weight, gain=0.3 if name.endswith("res.2.weight") else 0.7)
        # The first filter passes the image on; the others start blind to its brightness.
        network.m_head.weight[:, 0] -= network.m_head.weight[:, 0].mean((1, 2), keepdim=True)
        network.m_head.weight[0] = 0
        network.m_head.weight[0, 0, 1, 1] = 1
        network.m_tail.weight *= 0.05
        network.m_tail.weight[0, 0, 1, 1] = 1
    return network.to(memory_format=torch.channels_last)


@torch.no_grad()
def validation_psnr(network: DRUNet, clean: Tensor, sigma: float) -> float:
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    return -10 * (network(clean + sigma * noise, sigma) - clean).square().mean().log10().item()


def train(seconds: float) -> tuple[DRUNet, int]:
    scaled = [(grey(name, scale), weight) for name, weight in IMAGES.items() for scale in SCALES]
    images = [image for image, _ in scaled if min(image.shape) > PATCH]
    weights = torch.tensor([float(weight) for image, weight in scaled if min(image.shape) > PATCH])
    validation = grey("coffee", 0.5)[None, None, :200, :296]
    network = initial_network()
    optimizer = torch.optim.Adam(network.parameters(), RATE, betas=(0.9, 0.99), fused=True)
    start, step = time.process_time(), 0
    while (progress := (time.process_time() - start) / seconds) < 1:
        step += 1
        optimizer.param_groups[0]["lr"] = RATE * min(step / 200, (1 + math.cos(math.pi * progress)) / 2)
        clean = clean_batch(images, weights)
        # Low noise is drawn more often, since the last iterations of a solver work there.
        sigma = MAX_NOISE * torch.rand(BATCH, 1, 1, 1) ** 1.5
        noisy = clean + sigma * torch.randn_like(clean)
        # bfloat16 rounds to 1/256, as coarse as the lowest noise, so it serves the early steps only.
        with torch.autocast("cpu", torch.bfloat16, enabled=progress < 0.8):
            denoised = network(noisy, sigma)
        loss = ((denoised.float() - clean).abs() / (sigma + 0.03).sqrt()).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.3)
        optimizer.step()
        if step % 1000 == 0:
            psnr = validation_psnr(network, validation, 25 / 255)
            print(f"{progress:4.0%}  step {step}  {psnr:.2f} dB", flush=True)
    for level in (5, 15, 25, 50):
        print(f"noise {level}/255: {validation_psnr(network, validation, level / 255):.2f} dB")
    return network, step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", required=True, help="the .safetensors file to write")
    parser.add_argument("--minutes", type=float, default=13.0, help="CPU time to train for")
    parser.add_argument("--overwrite", action="store_true")
    options = parser.parse_args()
    refuse_existing(options.out, options.overwrite)
    torch.manual_seed(0)
    network, steps = train(60 * options.minutes)
    state = {name: weight.contiguous() for name, weight in network.state_dict().items()}
    with atomic_path(options.out, options.overwrite) as draft:
        draft.write_bytes(save(state, {**FORMAT, "steps": str(steps), "images": ", ".join(IMAGES)}))


if __name__ == "__main__":
    main()

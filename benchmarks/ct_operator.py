"""A^T A of ParallelBeam against ASTRA on the CPU:  python benchmarks/ct_operator.py

Both compute the same operator, at 128x128 with 30 views. ASTRA gets arrays that are linked once, and the
quickest of its three projectors.
"""

import time

import astra
import numpy as np
import torch

from invfold.imaging import ParallelBeam, ellipses

SIZE, VIEWS = 128, 30


def astra_normal(physics, kind):
    volume = astra.create_vol_geom(SIZE, SIZE)
    rays = astra.create_proj_geom("parallel", 1.0, physics.detectors, physics.angles.numpy())
    image, sinogram = np.zeros((SIZE, SIZE), "f4"), np.zeros((VIEWS, physics.detectors), "f4")
    image_id, sinogram_id = (
        astra.data2d.link("-vol", volume, image),
        astra.data2d.link("-sino", rays, sinogram),
    )
    shared = {"ProjectorId": astra.create_projector(kind, rays, volume), "ProjectionDataId": sinogram_id}
    forward = astra.algorithm.create({"type": "FP", "VolumeDataId": image_id, **shared})
    back = astra.algorithm.create({"type": "BP", "ReconstructionDataId": image_id, **shared})

    def normal(images):
        result = np.empty(images.shape, "f4")
        for source, target in zip(images.numpy(), result, strict=True):
            image[:] = source[0]
            astra.algorithm.run(forward)
            astra.algorithm.run(back)
            target[0] = image
        return result

    return normal


def seconds(function, images):
    times = []
    for _ in range(max(7, 100 // len(images))):
        began = time.perf_counter()
        function(images)
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def main():
    physics = ParallelBeam(SIZE, VIEWS)
    peers = {kind: astra_normal(physics, kind) for kind in ("linear", "line", "strip")}
    ours = lambda images: physics.A_adjoint(physics.A(images))
    print(f"A^T A at {SIZE}x{SIZE}, {VIEWS} views, {torch.get_num_threads()} torch thread(s); medians")
    for count, target in ((1, 4), (32, 15)):
        images = ellipses(count, SIZE)
        np.testing.assert_allclose(ours(images) / physics.scale**2, peers["linear"](images), rtol=1e-3)
        peer, kind = min((seconds(normal, images), kind) for kind, normal in peers.items())
        mine = seconds(ours, images)
        print(
            f"{count:2} image(s): invfold {1e3 * mine:.2f} ms, ASTRA ({kind}) {1e3 * peer:.2f} ms: "
            f"{peer / mine:.1f}x (target {target}x)"
        )


if __name__ == "__main__":
    main()

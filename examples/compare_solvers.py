"""Compare FBP and TV on 50 slices of a real head CT:  python examples/compare_solvers.py --out DIR

It simulates a scan with 20 views, then runs one `invfold audit` command, which it prints. Stop it
at any time: the same command resumes. Further options, such as --slurm, go on to `invfold audit`.
The slices come from Debian's invesalius-examples.
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

import invfold
from invfold.imaging import FBP, TV, ParallelBeam, head_ct

physics = ParallelBeam(size=64, angles=20)
# Both solvers have the settings with the best PSNR on ten slices that the audit leaves out.


def fbp(y):
    return FBP(cutoff=1.25)(y, physics)


def tv(y):
    return TV(weight=1e-4, iterations=20)(y, physics)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--quick", action="store_true", help="two slices only")
    options, further = parser.parse_known_args()

    scan = options.out / "scan.h5"
    truth = options.out / "truth.h5"
    slices = head_ct(physics.size)[0 : 4 if options.quick else 100 : 2]
    for path, array in ((scan, physics.measure(slices, noise=0.025, seed=0)), (truth, slices)):
        if not path.exists():
            invfold.write_array(path, array)

    command = ["audit", f"{__file__}:fbp", f"{__file__}:tv", str(scan), "--axis", "0", "--truth", str(truth)]
    command += ["--out", str(options.out), "--keep", "1", "--snr-db", "50"]
    # A far smaller search than the default, so that the run takes minutes on a laptop.
    command += ["-k", "3", "--count", "10", "--starts", "2", "--steps", "5", "--grid", "5", *further]
    print("invfold", shlex.join(command), flush=True)
    os.execv(sys.executable, [sys.executable, "-m", "invfold", *command])


if __name__ == "__main__":
    main()

"""Which parameters of an ODE can the data tell?  python examples/uncertainty_ode.py --out DIR

An SIR epidemic is observed through a share of its cases. Infections depend on `contact` times the number
infected, and reports on `reported` times that number. So a larger outbreak with fewer contacts and less
reporting gives the very same curve: of the five parameters, only `recovery` can be identified.
"""

import argparse
from pathlib import Path

import torch

import invfold

DAYS, NOISE = 40, 2.0
ESTIMATE = {"contact": 5e-5, "recovery": 0.15, "susceptible": 1e4, "infected": 20.0, "reported": 0.25}


def reported_cases(p):
    """Each day's cases, by classical Runge-Kutta steps of one day."""

    def slope(state):
        infections = p["contact"] * state[0] * state[1]
        return torch.stack([-infections, infections - p["recovery"] * state[1]])

    state, cases = torch.stack([p["susceptible"], p["infected"]]), []
    for _ in range(DAYS):
        k1 = slope(state)
        k2 = slope(state + k1 / 2)
        k3 = slope(state + k2 / 2)
        state = state + (k1 + 2 * k2 + 2 * k3 + slope(state + k3)) / 6
        cases.append(p["reported"] * state[1])
    return torch.stack(cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("uncertainty-ode"))
    parser.add_argument("--quick", action="store_true", help="fewer points")
    arguments = parser.parse_args()

    # The parameters span nine orders of magnitude, so each is measured in units of its estimate.
    manifold = invfold.uncertainty_manifold(
        reported_cases,
        ESTIMATE,
        dim=1,
        radius=NOISE * DAYS**0.5,
        scale=ESTIMATE,
        cap=3,
        steps=4 if arguments.quick else 16,
    )
    print(manifold.finding)
    for each in manifold.parameters:
        print(f"{each.name:>12}: {each.estimate:<8.3g} from {each.low:.3g} to {each.high:.3g}")
    manifold.save(arguments.out / "manifold.h5")
    manifold.report(arguments.out / "report.html", title="An epidemic seen through reported cases")
    print(f"Open {arguments.out / 'report.html'}")


if __name__ == "__main__":
    main()

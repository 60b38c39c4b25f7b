"""How near the exact projection one minute of training comes:  python benchmarks/projector_toys.py"""

import invfold
from invfold.projection.toys import TOYS


def main():
    print("| Set | Distance left |\n|---|---|")
    for name, toy in TOYS.items():
        projector = invfold.train_projector(*toy.sets(2000, seed=10), minutes=1)
        _, unseen = toy.sets(2000, seed=11)
        print(f"| {name} | {toy.distance_left(unseen, projector(unseen)):.1%} |", flush=True)


if __name__ == "__main__":
    main()

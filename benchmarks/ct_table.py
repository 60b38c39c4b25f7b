"""The CT table of docs/projection-results.md:  python benchmarks/ct_table.py --out DIR

It trains eight times on each data set, so it takes about twelve times --minutes.
"""

import argparse
from pathlib import Path

from invfold.imaging import compare_ct, ellipse_data, head_data
from invfold.imaging.ct_comparison import HEADER
from invfold.report.projection import write_gallery

DATA = {"ellipses": ellipse_data, "head": head_data}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--minutes", type=float, default=3, help="for each training on ellipses; a third on the head"
    )
    parser.add_argument("--data", choices=DATA, nargs="+", default=list(DATA))
    parser.add_argument("--out", type=Path, help="a folder for the pictures, which replace earlier ones")
    arguments = parser.parse_args()
    for name in arguments.data:
        data = DATA[name]()
        print(
            f"\n{data.name}: {len(data.clean)} clean images, {len(data.test)} test images\n\n{HEADER}",
            flush=True,
        )
        pictures = {}
        for row in compare_ct(data, arguments.minutes / (3 if name == "head" else 1)):
            print(row, flush=True)
            pictures.pop(row.caption, None)  # The picture shows the rows that start from tuned TV.
            pictures[row.caption] = row.images
        del pictures["+ projected gradient"]
        if arguments.out:
            write_gallery(data.test, pictures, arguments.out / f"ct-{name}.png", overwrite=True)


if __name__ == "__main__":
    main()

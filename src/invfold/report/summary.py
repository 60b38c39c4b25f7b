"""An audit in a few lines of text, for the commands."""

import textwrap

from invfold.report.html import decibels, number
from invfold.stability.results import Audit

LINE = 88


def summary(audit: Audit) -> str:
    """The finding, the notes, the worst output SNR of each method, the spectrum and the accuracy."""
    lines = [textwrap.fill(audit.finding, LINE)]
    lines += [textwrap.fill(f"Note: {note}", LINE) for note in audit.notes]
    rows = [["Input SNR", "Linear", "Sampling", "Manifold", "Attack"]]
    for level in audit.levels:
        found = [worst.output_snr_db for worst in (level.samples, level.manifold.worst, level.attack)]
        rows.append([decibels(snr) for snr in (level.snr_db, level.linear_snr_db, *found)])
    lines += ["", "Worst output SNR (lower is less stable)"]
    lines += ["".join(cell.rjust(11) for cell in row) for row in rows]
    values = ", ".join(number(value) for value in audit.spectrum.values.tolist())
    lines += ["", textwrap.fill(f"Top singular values: {values}", LINE)]
    if audit.psnr_db is not None:
        attacked = ", ".join(
            f"{decibels(level.attacked_psnr_db)} at {level.snr_db:.3g} dB"
            for level in audit.levels
            if level.attacked_psnr_db is not None
        )
        lines.append(f"PSNR: {decibels(audit.psnr_db)}; under attack {attacked}")
    return "\n".join(lines)

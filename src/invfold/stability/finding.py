"""Say what an audit found. It never says "stable": a search can only find instability, not rule it out."""

from collections.abc import Sequence

from invfold.jacobian.check import Check
from invfold.jacobian.jumps import JUMP_NOTE
from invfold.stability.results import Level

# Finite changes exceed the linear prediction when they are this many decibels (a factor of 2) above it.
_EXCESS_DB = 6.0


def state_finding(levels: Sequence[Level], check: Check, psnr_db: float | None) -> tuple[str, bool]:
    """The finding, and whether the solver jumps."""
    level = max(levels, key=lambda level: level.radius)
    attack, samples = level.attack, level.samples
    if attack.change:
        sentences = [
            f"A perturbation of {_percent(attack.input_snr_db)} of the measurement ({level.snr_db:.0f} dB) "
            f"can change the reconstruction by {_percent(attack.output_snr_db)} "
            f"({attack.output_snr_db:.1f} dB); "
            f"random noise of that size changed it by at most {_percent(samples.output_snr_db)}."
        ]
    else:
        sentences = [
            f"No perturbation tried at {level.snr_db:.0f} dB changed the reconstruction: "
            "the solver ignores its input there, or is flat between jumps."
        ]
    if psnr_db is not None:
        sentences.append(
            f"Its PSNR is {psnr_db:.1f} dB, and {level.attacked_psnr_db:.1f} dB under that attack."
        )
    exceeding = [level for level in levels if level.attack.output_snr_db < level.linear_snr_db - _EXCESS_DB]
    warnings = [note for note in check.notes if note.startswith(JUMP_NOTE)]
    if exceeding:
        worst = max(exceeding, key=lambda level: level.attack.gain)
        warnings = [
            f"{JUMP_NOTE}: finite changes exceed the linear prediction, so the spectrum understates its "
            f"instability. At {worst.snr_db:.0f} dB it amplifies a perturbation {worst.attack.gain:.3g} "
            f"times, where its Jacobian predicts {worst.manifold.spectrum.values[0]:.3g} at most."
        ]
    return " ".join(warnings + sentences), bool(warnings)


def _percent(snr_db: float) -> str:
    percent = 100 * 10 ** (-snr_db / 20)
    return f"{percent:.0f}%" if percent >= 10 else f"{percent:.2g}%"

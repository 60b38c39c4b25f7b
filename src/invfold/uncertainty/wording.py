"""Say what was found, and reword what the Jacobian layer says of "the solver" and "y"."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from invfold.errors import InvfoldError

_TERMS = {
    r",? (or|and) (use sample|leave them out|perturb fewer)[^.]*": "",
    r" Leave exact entries out with mask=\.": " Give a positive scale for every entry.",
    r"from measurement to image": "from signal to data",
    r"the reconstruction": "the predicted data",
    r"a perturbed measurement": "a signal near x",
    r"the measurement": "x",
    r"solver\(y\)": "forward(x)",
    r"\bsolver\b": "forward model",
    r"\bnoise_std\b": "scale",
    r"\by\b": "x",
}


def reworded(text: str) -> str:
    for term, replacement in _TERMS.items():
        text = re.sub(term, replacement, text)
    return text


@contextmanager
def in_terms_of_the_model() -> Iterator[None]:
    """Reword any refusal, but not what it quotes from the user's own exception."""
    try:
        yield
    except InvfoldError as error:
        cause: BaseException | None = error
        while isinstance(cause, InvfoldError):
            cause = cause.__cause__
        quoted = f": {cause}" if cause else "\0"
        error.args = (quoted.join(map(reworded, str(error).split(quoted))),)
        raise


def finding(
    offsets: Tensor, size: float, ends: list[str], radius: float, cap: float, combinations: int, scaled: bool
) -> str:
    """`offsets` are the points' distances from the estimate, whose norm is `size`."""
    farthest = offsets.max().item()
    share = f" ({farthest / size:.3g} times its norm)" if size else ""
    away = f"{farthest:.3g}{' scale units' if scaled else ''} away"
    sentences = [f"Signals up to {away} from the estimate{share} fit its data to within {radius:.3g}."]
    if "cap" in ends:
        sentences.append(f"The manifold goes on: it was followed only to the cap, a length of {cap:.3g}.")
    elif "closed" in ends:
        sentences.append("The manifold closes on itself.")
    if combinations:
        count = "One combination" if combinations == 1 else f"{combinations} combinations"
        sentences.append(f"{count} of the parameters cannot be identified.")
    return " ".join(sentences)


def shortfalls(ends: list[str], dropped: int, combinations: int, dim: int) -> list[str]:
    """Every known way in which the manifold understates the uncertainty."""
    notes = {
        "A curve stalled before the radius, where the forward model fails, jumps or bends too sharply. "
        "Signals beyond it may fit as well.": "stalled" in ends,
        f"Points left out because the forward model put them outside the radius: {dropped}.": dropped > 0,
        f"The manifold follows only {dim} of the {combinations} combinations that cannot be identified, "
        "so its ranges are too narrow. Raise dim.": combinations > dim,
    }
    return [note for note, applies in notes.items() if applies]

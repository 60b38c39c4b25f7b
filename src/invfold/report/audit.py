"""The report of one audit."""

from typing import Any

from matplotlib.figure import Figure

from invfold.report import charts, pictures
from invfold.report.explorer import build_explorer
from invfold.report.html import embed_figure, render
from invfold.report.pictures import Scene
from invfold.stability.results import Audit

PAGE_BYTES = 9_000_000
LEAST_EXPLORER_BYTES = 2_000_000
# Settings that change what the numbers mean.
SCOPES = {
    "mask": "Only the entries of the measurement inside a mask were perturbed.",
    "noise_std": "Radii, input SNRs and gains measure the input in units of its noise level.",
    "region": "Gains, SNRs and PSNR count only a chosen region of the output. The images show all of it.",
    "quantity": "The output here is a chosen function of the reconstruction, not the reconstruction itself.",
}


def figures(audit: Audit) -> dict[str, Figure]:
    scene = Scene.of(audit)
    return {
        "images": pictures.images_figure(audit, scene),
        "spectrum": charts.spectrum_figure(audit),
        "snr_map": charts.snr_map_figure(audit),
        "pixel_map": pictures.pixel_figure(scene),
        **{_methods_name(level.snr_db): pictures.methods_figure(level, scene) for level in audit.levels},
    }


def page_html(audit: Audit, title: str | None) -> str:
    scene = Scene.of(audit)
    embedded = {name: embed_figure(figure) for name, figure in figures(audit).items()}
    room = max(PAGE_BYTES - sum(map(len, embedded.values())), LEAST_EXPLORER_BYTES)
    return render(
        "audit.html",
        title=title or "Stability audit",
        figures=embedded,
        methods=[(level, embedded[_methods_name(level.snr_db)]) for level in audit.levels],
        explorer=build_explorer(audit, scene, room),
        **_facts(audit, scene),
    )


def notebook_html(audit: Audit) -> str:
    """Light and without scripts, so that it survives in a saved or shared notebook."""
    scene = Scene.of(audit)
    figure = embed_figure(pictures.methods_figure(scene.level, scene))
    return render("audit_notebook.html", figure=figure, **_facts(audit, scene))


def _facts(audit: Audit, scene: Scene) -> dict[str, Any]:
    return {
        "audit": audit,
        "scene": scene,
        "notes": [*audit.notes, *(scope for name, scope in SCOPES.items() if audit.settings.get(name))],
        "typical_gain": charts.typical_gain,
    }


def _methods_name(snr_db: float) -> str:
    return f"methods_{snr_db:g}dB"

"""Audit the stability of any reconstruction solver, and improve it from clean examples."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `invfold --help` does not wait for torch.
_HOMES = {
    "errors": ["InvfoldError", "ConvergenceError", "DerivativeError", "StabilityWarning"],
    "jacobian.check": ["Check"],
    "jacobian.external": ["linear_operator"],
    "jacobian.linearization": ["Jacobian", "linearize"],
    "stability.results": ["Audit", "Level", "Manifold", "Perturbation", "Samples", "Spectrum"],
    "stability.spectrum": ["jacobian_spectrum"],
    "stability.manifold": ["instability_manifold"],
    "stability.sampling": ["sample"],
    "stability.attack": ["attack"],
    "stability.audit": ["audit"],
    "projection.projector": ["Projector"],
    "projection.training": ["train_projector"],
    "uncertainty.manifold": ["uncertainty_manifold"],
    "uncertainty.results": ["Parameter", "UncertaintyManifold"],
    "files.arrays": ["read_array", "write_array"],
    "files.loading": ["load"],
    "batch.comparison": ["Comparison"],
    "batch.dataset": ["audit_dataset"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name == "imaging":
        return import_module("invfold.imaging")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'invfold' has no attribute {name!r}")
    return getattr(import_module(f"invfold.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "imaging"]

"""Adversarial projections: critics, their training and the Halpern projector."""

from invfold.projection.projector import Projector
from invfold.projection.solvers import AdversarialRegularizer, projected_gradient
from invfold.projection.training import train_projector

__all__ = ["AdversarialRegularizer", "Projector", "projected_gradient", "train_projector"]

"""Adversarial projections: critics, their training and the Halpern projector."""

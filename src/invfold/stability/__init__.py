"""The instability manifold, sampling, the attack and the audit that runs them all."""

"""Held-out loss of AutoLR and its peers, at equal gradient evaluations."""

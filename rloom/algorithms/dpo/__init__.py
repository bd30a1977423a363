"""Direct preference optimisation (Rafailov et al. 2023)."""

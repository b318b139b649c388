"""E2D2, encoder-decoder block diffusion (Arriola et al. 2025), and the paper's baselines."""

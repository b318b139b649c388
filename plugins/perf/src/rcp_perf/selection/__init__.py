"""Decides which kernels a run may use, by trying each on the user's own device."""

"""Causal language models, trained on tokens or on patches of them (Shao, Meng and Zhou 2024)."""

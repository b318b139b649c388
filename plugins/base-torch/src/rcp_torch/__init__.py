"""The PyTorch engine, optimizers, schedules and ops.

What a module lists in `__all__` is public. Importing this one imports no torch.
"""

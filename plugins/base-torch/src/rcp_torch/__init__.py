"""The PyTorch engine, optimizers, schedules and ops. Importing this module imports no torch."""

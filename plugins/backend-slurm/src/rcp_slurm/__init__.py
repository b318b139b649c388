"""Running on SLURM: submitting, requeueing, and the `rcp slurm` commands."""

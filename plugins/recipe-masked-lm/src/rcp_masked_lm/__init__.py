"""ExtremeBERT (Pan et al. 2022): masked-token pretraining, and fine-tuning on GLUE."""

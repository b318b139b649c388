"""Fine-tuning an encoder on labelled texts: the nine GLUE tasks, or your own."""

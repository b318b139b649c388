"""The `[schedule]` components, and ExtremeBERT's conf files."""

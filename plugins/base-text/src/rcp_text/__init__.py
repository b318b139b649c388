"""What text recipes share: readers, tokenizers, the token cache, batch planning, scorers."""

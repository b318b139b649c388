"""What text recipes share: readers, tokenizers, the token cache, batch planning, scorers.

What a module lists in `__all__` is public.
"""

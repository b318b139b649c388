"""Transformer big for translation (Vaswani et al. 2017), as NVIDIA trained it on WMT14."""

# The original's ids. 0 is a filler, and the decoder starts from EOS.
PAD, EOS, UNK = 1, 2, 3
SPECIALS = ("<reserved>", "<pad>", "</s>", "<unk>")

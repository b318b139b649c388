"""ParaGuide (Horvitz et al. 2024): diffusion from a paraphrase, steered towards a style."""

# RoBERTa's ids.
BOS, PAD, EOS = 0, 1, 2
SPECIALS = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}

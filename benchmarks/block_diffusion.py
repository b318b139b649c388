"""Time E2D2, with the paper's 151,936-row vocabulary, on CNN/DailyMail lengths.

`update` compares one update with the original's dense computation, on the same weights, text and
noise. `sample` compares decoding many articles at once with decoding them one by one. Weights and
ids are random: prompts have 512 tokens, where most articles are cut, and targets 72 on average.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
import tomllib
from functools import partial
from pathlib import Path
from typing import Any

import harness

VOCABULARY, EOS, MASK = 151_936, 151_643, 151_660
PADDED, PROMPT, TARGETS = 1024, 512, (72, 57, 87)


def build(kernels: str, options: argparse.Namespace) -> Any:
    import torch

    import rcp
    from rcp_block_diffusion.components import E2d2
    from rcp_torch._kernels import Auto
    from rcp_torch.device import choose_device
    from rcp_torch.ops import Ops

    device, context = choose_device("auto"), rcp.Context(1, Path(), print)
    ops = Ops()
    if kernels == "auto":
        ops = Auto().build_ops(device.type, options.precision, None, False, context)
    torch.manual_seed(1)
    recipe = tomllib.loads((Path(__file__).parents[1] / "recipes/e2d2_cnn.toml").read_text())
    sizes = {"paper": recipe, **recipe["profiles"]}[options.sizes]["model"]
    settings = E2d2(**{key: value for key, value in sizes.items() if key != "use"})
    data = argparse.Namespace(vocab_size=VOCABULARY)
    return settings.build_model(data, ops, context, fresh=True).to(device)


def articles(count: int, extra: tuple[int, ...] = (0,)) -> list[list[int]]:
    import numpy as np

    dice = np.random.default_rng(0)
    return [dice.integers(0, EOS, PROMPT + extra[n % len(extra)]).tolist() for n in range(count)]


def dense_loss(model: Any, batch: Any) -> Any:
    """Every row padded to 1,024, dense masks, every block decoded, and logits everywhere.

    Only the weights and the noise come from rcp. The mask is the leak-free one, as rcp's is.
    """
    import numpy as np
    import torch
    import torch.nn.functional as F

    from rcp_block_diffusion.loss import Denoising

    text, shape, device = model.corrupt(batch, Denoising()), model.shape, model.device
    more = (0, 0), (0, PADDED - text.ids.shape[1])
    clean = model.send(np.pad(text.ids, more, constant_values=EOS))
    masked, lengths = model.send(np.pad(text.masked, more)), model.send(text.lengths)
    places = torch.arange(PADDED, device=device)
    real, prompt = places < lengths[:, None], places < model.send(text.prompts)[:, None]
    down, across = places[:, None] // model.block_size, places // model.block_size
    reading = prompt[:, None] | (~prompt[:, :, None] & (across <= down) & real[:, None])
    writing = torch.cat([(across < down) & real[:, None], (across == down) & real[:, None]], 2)
    channels = torch.arange(0, shape.head_size, 2, device=device)
    angles = (places[:, None] / shape.rope_base ** (channels / shape.head_size)).repeat(1, 2)

    def norm(module: Any, x: Any) -> Any:
        return F.rms_norm(x.float(), module.weight.shape, module.weight, shape.norm_eps).to(x.dtype)

    def heads(x: Any, gain: Any = None) -> Any:
        x = x.unflatten(2, (-1, shape.head_size)).transpose(1, 2)
        if gain is None:
            return x
        x, turn = norm(gain, x), angles.repeat(x.shape[2] // PADDED, 1)
        first, second = x.chunk(2, -1)
        return x * turn.cos().to(x.dtype) + torch.cat([-second, first], -1) * turn.sin().to(x.dtype)

    def stack(module: Any, x: Any, memory: list[Any], visible: Any) -> Any:
        for layer in module.layers:
            attention, mlp = layer.self_attn, layer.mlp
            n = norm(layer.input_layernorm, torch.cat([*memory, x], 1))
            query = heads(attention.q_proj(n[:, -PADDED:]), attention.q_norm)
            key, value = heads(attention.k_proj(n), attention.k_norm), heads(attention.v_proj(n))
            key, value = (
                t.repeat_interleave(shape.heads // shape.kv_heads, 1) for t in (key, value)
            )
            mixed = F.scaled_dot_product_attention(query, key, value, visible[:, None])
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            n = norm(layer.post_attention_layernorm, x)
            x = x + mlp.down_proj(F.silu(mlp.gate_proj(n)) * mlp.up_proj(n))
        return norm(module.norm, x)

    encoded = stack(model.encoder, model.embedding(clean), [], reading)
    x = stack(model.decoder, model.embedding(clean.masked_fill(masked, MASK)), [encoded], writing)
    logits = F.linear(x.flatten(0, 1), model.embedding.weight)
    logits[:, MASK] = -torch.inf
    entropies = F.cross_entropy(logits, clean.flatten(), reduction="none").view_as(clean)
    return ((entropies * masked).sum(1) / (real & ~prompt).sum(1)).sum()


def updates(dense: bool, options: argparse.Namespace, record: Path) -> float:
    """Target tokens per second, with clipping, AdamW and the moving average. Records the losses."""
    import numpy as np
    import torch

    from rcp_block_diffusion.batch import Batch, padded
    from rcp_block_diffusion.loss import Denoising
    from rcp_torch.engine.ema import MovingAverage

    model, rows = build("plain" if dense else options.kernels, options), options.rows
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.98), fused=True)
    average = MovingAverage(dict(model.named_parameters()), 0.9999)
    ids, lengths = padded(articles(rows, TARGETS), EOS)
    figures, clock = [], [time.perf_counter()]
    for step in range(options.warmup + options.steps):
        seeds = range(step * rows, (step + 1) * rows)
        batch = Batch(ids, np.full(rows, PROMPT), lengths, seeds, np.empty((rows, 2)), EOS, MASK)
        with torch.autocast(model.device.type, torch.bfloat16, options.precision == "bf16"):
            loss = (
                dense_loss(model, batch) if dense else Denoising().loss(model, batch).sum
            ) / rows
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        average.update()
        figures += [loss.item(), norm.item()]
        clock.append(time.perf_counter())
    record.write_text(json.dumps(figures))
    return options.steps * float((lengths - PROMPT).sum()) / (clock[-1] - clock[options.warmup])


def sampling(count: int, at_once: int, options: argparse.Namespace, record: Path) -> float:
    """As the paper times it: no stopping, no penalties, prompts included. Records the ids."""
    import torch

    from rcp_block_diffusion.generate import BlockSampler
    from rcp_block_diffusion.sampler import Sampler

    model, prompts = build(options.kernels, options).eval(), articles(count)
    # Left as it starts, the model writes one token over and over, and any two texts would agree.
    for layer in model.decoder_layers:
        torch.nn.init.constant_(layer.self_attn.q_norm.weight, 8.0)
        torch.nn.init.normal_(layer.self_attn.o_proj.weight, std=0.1)

    def decode(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        settings = BlockSampler(tokens, fp32=options.precision == "fp32")
        with torch.autocast(model.device.type, torch.bfloat16):
            return Sampler(model, settings, MASK, EOS, frozenset()).sample(
                prompts, [0] * len(prompts)
            )

    decode([prompt[:16] for prompt in prompts[:at_once]], model.block_size)
    began, texts = time.perf_counter(), []
    for start in range(0, count, at_once):
        texts += decode(prompts[start : start + at_once], options.tokens)
    seconds = time.perf_counter() - began
    record.write_text(json.dumps(texts))
    return sum(map(len, texts)) / seconds


def measure(contenders: dict[str, Any], options: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    """Each contender's measurement, and what it recorded."""
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: Path(scratch, str(number)) for number, name in enumerate(contenders)}
        runs = {n: partial(harness.isolated, *contenders[n], options, files[n]) for n in files}
        found = list(harness.compare(runs, options.rounds).values())
        return found, [json.loads(file.read_text()) for file in files.values()]


def compare_updates(options: argparse.Namespace) -> list[bool]:
    contenders = {"dense": (updates, True), "rcp": (updates, False)}
    (peer, ours), figures = measure(contenders, options)
    for name, found in zip(contenders, figures, strict=True):
        print(f"{name:<8}loss and gradient norm of each update:", *(f"{x:.4f}" for x in found))
    gap = max(abs(a / b - 1) for a, b in zip(figures[0][::2], figures[1][::2], strict=True))
    return [
        harness.target("speed", ours.tokens_per_second / peer.tokens_per_second, 3),
        harness.target("peak memory", ours.peak_bytes / peer.peak_bytes, at_most=1 / 3),
        harness.target("largest gap between the losses, in percent", 100 * gap, at_most=0.1),
    ]


def compare_sampling(options: argparse.Namespace) -> list[bool]:
    contenders = {
        f"{options.singles} articles, one by one": (sampling, options.singles, 1),
        f"{options.articles} articles at once": (sampling, options.articles, options.articles),
    }
    (peer, ours), (alone, together) = measure(contenders, options)
    same = sum(first == second for first, second in zip(alone, together, strict=False))
    print(
        f"{same} of {len(alone)} texts are the same, with {len(set().union(*alone))} distinct ids"
    )
    return [
        harness.target("speed", ours.tokens_per_second / peer.tokens_per_second, 3),
        harness.target("share of texts that are the same", same / len(alone), 1),
    ]


def main() -> int:
    parser = harness.options(__doc__, steps=2)
    parser.set_defaults(warmup=1, rounds=1)
    parser.add_argument("what", choices=("update", "sample"))
    parser.add_argument(
        "--sizes", choices=("paper", "laptop"), default="paper", help="of the layers"
    )
    parser.add_argument("--kernels", choices=("auto", "plain"), default="auto", help="rcp's ops")
    parser.add_argument("--rows", type=int, default=3, help="articles in an update")
    parser.add_argument("--articles", type=int, default=32, help="articles decoded at once")
    parser.add_argument("--singles", type=int, default=32, help="how many are also decoded alone")
    parser.add_argument("--tokens", type=int, default=256, help="new tokens for each article")
    options = parser.parse_args()
    return (
        0
        if all((compare_updates if options.what == "update" else compare_sampling)(options))
        else 1
    )


if __name__ == "__main__":
    sys.exit(main())

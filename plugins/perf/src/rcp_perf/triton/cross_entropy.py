"""One program takes a row of logits: a pass for its loss, then one that writes its gradient.

Whole blocks are read without a mask, so loads stay vectorised for a vocabulary of any size.
"""

import triton
import triton.language as tl


@triton.jit
def _logits(row: tl.tensor, bias: tl.tensor, ids: tl.tensor, inside: tl.tensor) -> tl.tensor:
    z = tl.load(row + ids, inside).to(tl.float32)
    if bias is not None:
        z += tl.load(bias + ids, inside).to(tl.float32)
    return z


@triton.jit
def _absorb(
    z: tl.tensor, counted: tl.tensor, peak: tl.tensor, masses: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Add a block to the running maximum, sums of exponentials, and sums of logits."""
    sums += tl.where(counted, z, 0.0)
    z = tl.where(counted, z, -float("inf"))
    higher = tl.maximum(peak, tl.max(z, 0))
    return higher, masses * tl.exp(peak - higher) + tl.exp(z - higher), sums


@triton.jit
def _gradient(
    z: tl.tensor,
    ids: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    targets: tl.tensor,
    smoothing: tl.tensor,
    uniform: tl.tensor,
    suppressed: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:
    grad = tl.exp(z - peak) * (K / mass) - K * uniform
    for j in tl.static_range(K):
        grad -= tl.where(ids == tl.load(targets + j).to(tl.int32), 1 - smoothing, 0.0)
    return tl.where(ids == suppressed, 0.0, grad)


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    smoothing: tl.tensor,
    uniform: tl.tensor,
    suppressed: tl.tensor,
    nll: tl.tensor,
    losses: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    WITH_GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`uniform` is the share of a target that smoothing gives to each id."""
    index = tl.program_id(0).to(tl.int64)
    row, targets = logits + index * stride, targets + index * K
    whole: tl.constexpr = WIDTH // BLOCK * BLOCK
    last = whole + tl.arange(0, BLOCK)

    # A finite start keeps a block of nothing but minus infinity from giving NaN.
    peak = tl.full((), -3e38, tl.float32)
    masses, sums = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, whole, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        z = _logits(row, bias, ids, None)
        peak, masses, sums = _absorb(z, ids != suppressed, peak, masses, sums)
    if whole < WIDTH:
        z = _logits(row, bias, last, last < WIDTH)
        peak, masses, sums = _absorb(z, (last < WIDTH) & (last != suppressed), peak, masses, sums)
    mass = tl.sum(masses, 0)

    spread = smoothing * (peak + tl.log(mass)) - uniform * tl.sum(sums, 0)
    loss = tl.where(smoothing > 0, K * spread, 0.0)
    for j in tl.static_range(K):
        target = tl.load(targets + j)
        known = (target >= 0) & (target < WIDTH)
        surprise = peak - _logits(row, bias, target, known) + tl.log(mass)
        surprise = tl.where(target == suppressed, float("inf"), surprise)
        # Raising an error would mean waiting for the GPU. A NaN loss stops the run instead.
        surprise = tl.where(known, surprise, float("nan"))
        tl.store(nll + index * K + j, surprise)
        loss += (1 - smoothing) * surprise
    tl.store(losses + index, loss)

    if WITH_GRADIENT:
        # Every thread must have read the targets' logits before any overwrites them.
        tl.debug_barrier()
        for start in range(0, whole, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            z = _logits(row, bias, ids, None)
            grad = _gradient(z, ids, peak, mass, targets, smoothing, uniform, suppressed, K)
            tl.store(row + ids, grad.to(logits.dtype.element_ty))
        if whole < WIDTH:
            z = tl.where(last < WIDTH, _logits(row, bias, last, last < WIDTH), peak)
            grad = _gradient(z, last, peak, mass, targets, smoothing, uniform, suppressed, K)
            tl.store(row + last, grad.to(logits.dtype.element_ty), last < WIDTH)

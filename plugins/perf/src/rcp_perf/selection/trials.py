"""Compares one kernel with the plain op in float64: results, gradients and dropout."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rcp_perf.ops.inputs import PLAIN
from rcp_perf.tables import table
from rcp_torch.device import DTYPES, to_device
from rcp_torch.engine.passes import Passes
from rcp_torch.ops import Ops
from rcp_torch.packing import Packing

# As a share of the largest element: several roundings, and far less than a wrong term gives.
_TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 4e-3}
# Several tiles each way, and a whole number of none.
_ROWS, _WIDTH, _RATE = 141, 208, 0.25


class WrongResultError(Exception):
    """A kernel ran, and its answer is not the plain op's."""


@dataclass(frozen=True)
class Trial:
    ops: Ops
    device: str
    precision: str

    def run(self, op: str) -> None:
        """Raises `WrongResultError`, or whatever the kernel raises. Reseeds torch."""
        torch.manual_seed(0)
        getattr(self, f"_{op}")()

    def _narrow(self, *shape: int) -> Tensor:
        return self._wide(*shape).to(DTYPES[self.precision])

    def _wide(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def _mask(self) -> Tensor:
        """The factors of the first dropout in `_compare`."""
        torch.manual_seed(1)
        return self.ops.dropout(torch.ones(_ROWS, _WIDTH, device=self.device), _RATE)

    def _call(self, kernel: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        torch.manual_seed(1)
        kind, dtype = inputs[0].device.type, DTYPES[self.precision]
        with torch.autocast(kind, dtype, enabled=self.precision != "fp32"):
            return kernel(*inputs)

    def _compare(
        self, kernel: Callable[..., Any], plain: Callable[..., Any], *inputs: Tensor
    ) -> None:
        got = _with_gradients(lambda *x: self._call(kernel, x), inputs)
        wanted = _with_gradients(plain, [x.double() for x in inputs])
        for actual, expected in zip(got, wanted, strict=True):
            self._expect(actual, expected)

    def _expect(self, actual: Tensor, expected: Tensor) -> None:
        if actual.shape != expected.shape:
            raise WrongResultError(f"a result has the shape {list(actual.shape)}")
        error = float((actual - expected).abs().max() / expected.abs().max())
        if not error <= _TOLERANCES[self.precision]:
            raise WrongResultError(f"it differs from the plain op by {error:.2g} of the result")

    def _same(self, op: str, inputs: Sequence[Tensor], *settings: Any) -> None:
        kernel, plain = getattr(self.ops, op), getattr(PLAIN, op)
        self._compare(lambda *x: kernel(*x, *settings), lambda *x: plain(*x, *settings), *inputs)

    def _linear(self) -> None:
        weight = self._wide(_WIDTH - 7, 3 * _WIDTH)
        self._same("linear", [self._wide(_ROWS, 3 * _WIDTH), weight, self._wide(len(weight))])
        if joined := getattr(self.ops.linear, "joined", None):
            self._two_updates(joined, self._narrow(_ROWS, _WIDTH))

    def _two_updates(self, joined: Callable[..., Any], x: Tensor) -> None:
        """Of two micro-batches each: the copies are refreshed, and the gradients add up."""
        weights = nn.ParameterList(self._wide(size, _WIDTH) for size in (64, 24))
        passes = Passes(weights)
        for _ in range(2):
            weights.zero_grad()
            with passes.running():
                for part in x.chunk(2):
                    out = torch.cat(self._call(lambda y: joined(y, list(weights)), [part]), 1)
                    passes.backward(out.float().square().sum() / 2)
            wanted = torch.cat(list(weights)).detach().double() @ x.double().T @ x.double()
            self._expect(torch.cat([weight.grad for weight in weights]), wanted)
            weights[0].detach().normal_()

    def _dropout(self) -> None:
        mask = self._mask()
        again = self.ops.dropout(torch.ones_like(mask), _RATE)
        dropped, twice = (mask == 0).float().mean(), (mask + again == 0).float().mean()
        if max(abs(dropped - _RATE), abs(twice - _RATE**2), abs(mask.mean() - 1)) > 0.02:
            raise WrongResultError("its masks do not have the rate that was asked for")
        x = self._narrow(_ROWS, _WIDTH)
        self._compare(lambda x: self.ops.dropout(x, _RATE), lambda x: x * mask, x)

    def _layer_norm(self) -> None:
        affine = self._wide(_WIDTH), self._wide(_WIDTH)
        self._same("layer_norm", [self._wide(_ROWS, _WIDTH) + 1, *affine], 1e-5)

    def _rms_norm(self) -> None:
        self._same("rms_norm", [self._wide(_ROWS, _WIDTH) + 1, self._wide(_WIDTH)], 1e-5)

    def _add_norm(self, op: str, *affine: Tensor) -> None:
        inputs = [self._narrow(_ROWS, _WIDTH), self._wide(_ROWS, _WIDTH) + 1, *affine]
        self._same(op, inputs, 1e-5, 0.0)
        mask, dtype = self._mask(), DTYPES[self.precision]
        self._compare(
            lambda *x: getattr(self.ops, op)(*x, 1e-5, _RATE, dtype),
            lambda branch, *x: getattr(PLAIN, op)(branch * mask, *x, 1e-5, 0.0),
            *inputs,
        )

    def _add_layer_norm(self) -> None:
        self._add_norm("add_layer_norm", self._wide(_WIDTH), self._wide(_WIDTH))

    def _add_rms_norm(self) -> None:
        self._add_norm("add_rms_norm", self._wide(_WIDTH))

    def _bias_activation(self) -> None:
        inputs, mask = [self._narrow(_ROWS, _WIDTH), self._wide(_WIDTH)], self._mask()

        def plain(x: Tensor, bias: Tensor, activation: str) -> Tensor:
            return PLAIN.bias_activation(x, bias, activation, 0.0) * mask

        for name in ("relu", "gelu"):
            self._same("bias_activation", inputs, name, 0.0)
            kernel = partial(self.ops.bias_activation, activation=name, rate=_RATE)
            self._compare(kernel, partial(plain, activation=name), *inputs)

    def _swiglu(self) -> None:
        self._same("swiglu", self._narrow(_ROWS, 2 * _WIDTH).chunk(2, -1))

    def _rotary(self) -> None:
        angle = self._wide(_ROWS, 32)
        self._same("rotary", [self._narrow(2, _ROWS, 3, 64)], angle.cos(), angle.sin())

    def _attention(self) -> None:
        queries, keys = (self._packing(lengths) for lengths in ([5, 70, 1, 33], [40, 9, 3, 66]))
        own = self._narrow(queries.tokens, 3, 2, 64).unbind(1)
        other = self._narrow(keys.tokens, 2, 2, 64).unbind(1)
        self._same("attention", own, queries, queries, True)
        self._same("attention", [own[0], *other], queries, keys)
        self._same("attention", [self._narrow(queries.tokens, 4, 64), *other], queries, keys)

        # The mask is the kernel's own affair. With values of one, a result is the sum of a row's
        # weights, and the values' gradient adds up to the same only if both passes share a mask.
        ones = torch.ones_like(other[1], requires_grad=True)
        sums = self._call(
            lambda *x: self.ops.attention(*x, queries, keys, False, _RATE),
            [own[0], other[0], ones],
        )
        (grad,) = torch.autograd.grad(sums, ones, torch.ones_like(sums))
        sums = sums.detach().float()
        self._expect(keys.pad(grad.float()).sum(1), queries.pad(sums).sum(1))
        if not (abs(sums.mean() - 1) < 0.1 and sums.std() > 0.05):
            raise WrongResultError("its dropout does not have the rate that was asked for")

    def _span_attention(self) -> None:
        # At a second size, flex attention compiles the kernel that serves all further ones.
        for lengths in ([150, 9, 70], [3, 290]):
            queries, keys = self._packing(lengths), self._packing([2 * n for n in lengths])
            sizes = torch.tensor(lengths, device=self.device)
            block, length = queries.positions // 8 * 8, sizes.repeat_interleave(sizes)
            bounds = 0 * block, block, length + block, length + length.minimum(block + 8)
            spans = torch.stack(bounds, 1).view(-1, 2, 2).int()
            inputs = [self._narrow(queries.tokens, 4, 64), *self._narrow(2, keys.tokens, 2, 64)]
            self._same("span_attention", inputs, queries, keys, spans)

    @torch.no_grad()
    def _gathered_attention(self) -> None:
        inputs = [self._narrow(12, 3, 44), *self._narrow(_ROWS, 2, 3, 44).unbind(1)]
        listed = torch.randint(-20, _ROWS, (4, 19), device=self.device)
        wanted = PLAIN.gathered_attention(*(x.double() for x in inputs), listed)
        self._expect(self.ops.gathered_attention(*inputs, listed), wanted)

    @torch.no_grad()
    def _top_log_softmax(self) -> None:
        logits = self._narrow(19, 4517)
        banned = logits[:2].argmax(1)
        log_p = logits.double().log_softmax(1).index_fill(1, banned, -torch.inf)
        best, ids = self.ops.top_log_softmax(logits, 8, banned)
        for found in (best, log_p.gather(1, ids)):
            self._expect(found, log_p.topk(8).values)

    def _packing(self, lengths: list[int]) -> Packing:
        return to_device(Packing.of(lengths), torch.device(self.device))

    def _linear_cross_entropy(self) -> None:
        vocabulary = 4517
        inputs = [self._narrow(19, 32), self._narrow(vocabulary, 32).float() / 4]
        targets = torch.randint(1, vocabulary, (19, 2), device=self.device)
        self._same("linear_cross_entropy", inputs, targets[:, 0])
        weights = torch.rand(19, device=self.device)

        def loss(ops: Ops, hidden: Tensor, weight: Tensor, bias: Tensor) -> Any:
            return ops.linear_cross_entropy(hidden, weight, targets, bias, weights, 0.1, 0)

        bias = self._wide(vocabulary)
        self._compare(partial(loss, self.ops), partial(loss, PLAIN), *inputs, bias)


def verdicts(
    backend: str, device: str, precision: str, ops: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Each op's fault, which is empty if it has none."""
    trial = Trial(Ops().overlay(backend, **table(backend)), device, precision)
    for op in ops:
        try:
            trial.run(op)
            yield op, ""
        except WrongResultError as error:
            yield op, str(error)


def _with_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    outputs, generator = [y for y in results if y.requires_grad], torch.Generator().manual_seed(2)
    slopes = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    return [y.detach() for y in (*results, *torch.autograd.grad(outputs, leaves, slopes))]

"""Registers a kernel with `torch.library`, and skips the dispatcher when nothing is watching."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_ORDINARY = (Tensor, torch.nn.Parameter)


class Registered:
    """The op `torch.ops.rcp.<name>`, as a decorator on the function that computes it.

    Compiling, fake tensors and selective checkpointing need the registered op. Ordinary eager
    calls go straight to the function: torch's wrappers would cost more than a small kernel does.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        name = f"rcp::{function.__name__.lstrip('_')}"
        self._function = self._eager = function
        self._op = torch.library.custom_op(name, function, mutates_args=())

    def set_outputs(self, outputs: Callable[..., Any]) -> None:
        """`outputs` takes the op's arguments and gives unfilled tensors like its results."""
        self._op.register_fake(outputs)

    def set_gradients(self, save: Callable[..., None], gradients: Callable[..., Any]) -> None:
        """As `setup_context` and `backward` of a `torch.autograd.Function`."""
        self._op.register_autograd(gradients, setup_context=save)
        function = self._function

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            save(ctx, inputs, output)
            return output

        backward = torch.autograd.function.once_differentiable(gradients)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        node: Any = type(f"rcp{function.__name__}", (torch.autograd.Function,), methods)
        self._eager = node.apply

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
            return self._op(*inputs)
        for x in inputs:
            if isinstance(x, Tensor) and type(x) not in _ORDINARY:
                return self._op(*inputs)
        return (self._eager if torch.is_grad_enabled() else self._function)(*inputs)

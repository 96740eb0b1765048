"""Runs the decoder on a pack, either eagerly or, in training, compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vltune.options import Options
from vltune.ranks import print0
from vltune.tree import compiling
from vltune.tree.packing import Pack
from vltune.tree.trees import EagerTree, Tree

Decoder = Callable[..., Tensor]  # from a tree and tensors of (tokens, ...) to (tokens, width)


class DecoderRunner:
    """Runs a script's `decoder`. `why_not_compiled` is the reason if it cannot be compiled."""

    def __init__(
        self,
        model: nn.Module,
        decoder: Decoder,
        opts: Options,
        is_recurrent: bool = False,
        why_not_compiled: str = "",
    ) -> None:
        self.decoder = decoder
        self.opts = opts
        self.why_not_compiled = why_not_compiled
        if opts.quantize == "8bit":
            self.why_not_compiled = "8-bit layers synchronize with the GPU in every matmul"

        self.compiled: Any = None
        if opts.fast and not self.why_not_compiled:
            from vltune.tree.compiled_decoder import CompiledDecoder

            self.compiled = CompiledDecoder(model, decoder, opts, is_recurrent)
        self.has_to_explain = opts.fast or opts.device.startswith("cuda")

        # The generation scheduler keeps these here, so that they persist between calls.
        self.eager_steps = 0
        self.replays_agree: bool | None = None

    def run(self, pack: Pack, x: Tensor, *inputs: Tensor, tree: Tree | None = None) -> Tensor:
        """The decoder's output at each token of a pack."""
        if tree or not torch.is_grad_enabled():
            return self.decoder(tree or EagerTree(pack, self.opts), x, *inputs)

        # If x requires grad, the first layer shares the other layers' compiled code, and a pack
        # that uses no trainable weight still has a backward pass.
        if not x.requires_grad:
            x = x.detach().requires_grad_()
        if self.compiled:
            return self.compiled.run(pack, x, *inputs)

        if self.has_to_explain:
            self.has_to_explain = False
            reason = self.why_not_compiled or compiling.why_not(self.opts)
            print0(f"the decoder runs eagerly, as {reason}")
        return self.decoder(EagerTree(pack, self.opts), x, *inputs)

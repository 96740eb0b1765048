"""Estimates a run's GPU memory from the model's sizes, and chooses defaults that fit."""

from collections import Counter
from typing import Any

import torch

from vltune.model.sizes import Linear, Sizes, SizesOf, Stack, measure
from vltune.options import Options
from vltune.ranks import all_gather_object, print0, ranks_in_a_node, world_size
from vltune.tree.packing import LOSS_CHUNK

PACK_SIZES = (4096, 2048, 1024)
LARGE_PACK_SIZES = (16384, 8192)
CAPTURED_PACK_SIZE = 8192  # a CUDA graph has no launch overhead to amortize, and never frees memory
QUANTISED_BYTES: dict[str | None, float] = {"4bit": 0.5, "8bit": 1.0}
SCALE_BYTES = 4 / 64  # per 4-bit weight: an fp32 scale for each block of 64, which is not sharded
BESIDE_THE_POOL = 3e9  # for the vision encoder and evaluation, which cannot use the CUDA graph pool


def number_size(opts: Options) -> int:
    """Bytes per element on a GPU. --mode check runs on a CPU, whose fp32 default is ignored."""
    is_chosen = opts.device != "cpu" or "dtype" in opts.given
    return 4 if opts.dtype == "fp32" and is_chosen else 2


def adapted(opts: Options, sizes: Sizes) -> list[Linear]:
    if not opts.has_lora:
        return []
    suffixes = tuple(f".{target}" for target in opts.lora_targets or ()) or ("",)
    return [linear for linear in sizes.decoder.linears if linear.name.endswith(suffixes)]


def weight_bytes(opts: Options, sizes: Sizes, ranks: int = 1) -> float:
    """Bytes per rank for the weights, and for the gradients and AdamW state of those that train."""
    size = number_size(opts)
    trained = 16.0  # bytes in fp32: the weight, its gradient, and AdamW's two moments

    in_layers = sizes.decoder.weights + sizes.decoder.experts
    frozen = QUANTISED_BYTES.get(opts.quantize, size)
    layers = in_layers * (trained if opts.tune == "full" else frozen)
    layers += trained * opts.lora_rank * sum(a.inputs + a.outputs for a in adapted(opts, sizes))
    if opts.shard:  # two layers are all-gathered at a time, and one has its full gradient
        layers = layers / ranks + (2 * size + 4) * in_layers / sizes.decoder.depth

    if opts.quantize == "4bit":
        layers += SCALE_BYTES * in_layers
    if opts.lora_vision:
        layers += trained * opts.lora_rank * sum(a.inputs + a.outputs for a in sizes.tower.linears)

    trains = {"language": opts.tune == "full", "vision": opts.train_vision}
    rest = 0.0
    for part, count in (sizes.weights - Counter(language=in_layers)).items():
        rest += count * (trained if trains.get(part, opts.train_projector) else size)
    return layers + rest + (trained - size) * sizes.also_trained


def kept_bytes(opts: Options, sizes: Sizes, tokens: int, checkpointing: bool) -> float:
    """Bytes of activations that a forward pass saves for the backward pass, excluding the loss."""
    size = number_size(opts)

    def of(stack: Stack, tokens: float, trains: bool, extra: float = 0) -> float:
        kept = tokens * (stack.kept(size, trains) + extra)
        if trains and size == 2:
            kept += size * stack.weights  # autocast's half-precision copies of the weights
        if not checkpointing:
            return kept
        # Each layer's input, and all the activations of the one layer that is being recomputed.
        return tokens * stack.depth * stack.width * (4 if trains else size) + kept / stack.depth

    # A LoRA adapter saves its input, its dropout mask, and its low-rank activation.
    mask = 1 if opts.lora_dropout else 0
    extra = sum(a.inputs * (size + mask) + opts.lora_rank * size for a in adapted(opts, sizes))
    extra += sizes.also_kept
    kept = of(sizes.decoder, tokens, opts.tune == "full", extra)
    if not opts.frozen_tower:
        extra = sum(a.inputs * size for a in sizes.tower.linears if opts.lora_vision)
        kept += of(sizes.tower, tokens * sizes.patches, opts.train_vision, extra)
    if sizes.bridge:
        kept += of(*sizes.bridge, trains=opts.train_projector)
    return kept


def needed(opts: Options, sizes: Sizes, tokens: int, checkpointing: bool, ranks: int = 1) -> float:
    """The peak memory of a training step, in bytes."""
    tokens = sizes.row_tokens if sizes.is_padded else max(tokens, sizes.row_tokens)
    logits = min(tokens, LOSS_CHUNK) * sizes.vocabulary * 12  # in fp32, and twice in the backward
    kept = kept_bytes(opts, sizes, tokens, checkpointing)
    if opts.fast and not sizes.is_padded:  # the CUDA graph pool permanently holds a padded pack
        from vltune.tree.static_tree import padded_length

        padded = padded_length(tokens)
        kept = kept_bytes(opts, sizes, padded, checkpointing) + BESIDE_THE_POOL
    return weight_bytes(opts, sizes, ranks) + kept + logits


def choose(opts: Options, sizes: Sizes, free: float, ranks: int = 1) -> tuple[int, bool] | None:
    """The fastest --pack-tokens and --grad-checkpointing that fit in `free` bytes, or None."""
    # Prefer large packs: a fast GPU computes a small one faster than Python launches its kernels.
    is_linear = not sizes.is_padded and opts.attention != "dense"
    is_fast_gpu = not opts.device.startswith("mps")
    if is_linear and is_fast_gpu and not (opts.grad_checkpointing or opts.pack_tokens):
        is_captured = opts.fast and not opts.shard
        for tokens in [CAPTURED_PACK_SIZE] if is_captured else LARGE_PACK_SIZES:
            if needed(opts, sizes, tokens, False, ranks) < 0.75 * free:  # only with room to spare
                return tokens, False

    usable = 0.92 * free  # allow for fragmentation
    is_fixed = "grad_checkpointing" in opts.given or opts.grad_checkpointing
    for checkpointing in [opts.grad_checkpointing] if is_fixed else [False, True]:
        for tokens in [opts.pack_tokens] if opts.pack_tokens else PACK_SIZES:
            if needed(opts, sizes, tokens, checkpointing, ranks) < usable:
                return tokens, checkpointing
    return None


def free_bytes(device: str) -> float | None:
    """An accelerator's free memory in bytes, or None if the device does not report it."""
    if device.startswith("cuda"):
        torch.cuda.empty_cache()  # an earlier run in this process may have left cached blocks
        return torch.cuda.mem_get_info(device)[0]
    if device.startswith("mps"):
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return None


def fit(opts: Options, model_class: Any, prompter: Any, sizes_of: SizesOf | None) -> None:
    """For training on a GPU, fill in --pack-tokens and --grad-checkpointing, and --shard-ranks."""
    free = free_bytes(opts.device) if opts.mode == "train" else None
    if free is None:
        return
    sizes = measure(model_class, prompter, sizes_of)
    free = min(all_gather_object(free))
    if opts.shard and not opts.shard_ranks:
        in_a_node = ranks_in_a_node()
        opts.shard_ranks = in_a_node if choose(opts, sizes, free, in_a_node) else world_size()

    ranks = opts.shard_ranks if opts.shard and opts.shard_ranks else world_size()
    smallest = (
        opts.pack_tokens or PACK_SIZES[-1],
        opts.grad_checkpointing or "grad_checkpointing" not in opts.given,
    )
    opts.pack_tokens, opts.grad_checkpointing = choose(opts, sizes, free, ranks) or smallest

    # A longer row than planned runs alone, with gradient checkpointing unless the user disabled it.
    if not opts.grad_checkpointing and "grad_checkpointing" not in opts.given:
        opts.planned_tokens = max(opts.pack_tokens, sizes.row_tokens)
        opts.planned_patches = opts.planned_tokens * sizes.patches

    peak = needed(opts, sizes, opts.pack_tokens, opts.grad_checkpointing, ranks)
    opts.spare_layer_bytes = max(0.0, 0.85 * free - peak) / sizes.decoder.depth
    switch = "--grad-checkpointing" if opts.grad_checkpointing else "--no-grad-checkpointing"
    print0(
        f"chose --pack-tokens {opts.pack_tokens} {switch}, "
        f"which should take {peak / 1e9:.1f} of the {free / 1e9:.1f} GB that are free"
    )


def summary(opts: Options, sizes: Sizes, longest: int) -> str:
    """The estimate that --mode check prints. `longest` is the longest row's length in tokens."""
    tokens = max(opts.pack_tokens or PACK_SIZES[0], longest)
    least = max(opts.pack_tokens or PACK_SIZES[-1], longest)
    most_gb = needed(opts, sizes, tokens, opts.grad_checkpointing) / 1e9
    least_gb = needed(opts, sizes, least, checkpointing=True) / 1e9
    return (
        f"GPU memory, estimated for one GPU: {most_gb:.1f} GB with packs of {tokens} tokens, "
        f"or {least_gb:.1f} GB with packs of {least} and --grad-checkpointing"
    )

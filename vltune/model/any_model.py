"""Runs transformers' vision encoders and language models for InternVL and BLIP-2, with all patches.

Most causal language models accept our attention function. Some also mix neighbouring tokens in
other ways, which would leak between packed rows. So a model is tested when it is loaded: if packed
rows do not reproduce its ordinary forward pass, each row runs alone.
"""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vltune.data.samples import Sample
from vltune.errors import fail, in_brief
from vltune.model import quantizing, tuning
from vltune.model.fusion import FusedMatmul, linear
from vltune.model.pretrained import (
    model_folder,
    part_config,
    pixel_statistics,
    read_tensors,
    require_match,
    weight_files,
)
from vltune.model.tuning import InitState
from vltune.options import Options
from vltune.ranks import print0
from vltune.transfers import upload
from vltune.tree import packing
from vltune.tree.decoder_runner import DecoderRunner
from vltune.tree.generation import Request, Scheduler
from vltune.tree.kv_cache import KVCache, Prefill
from vltune.tree.trees import EagerTree

HEADS = ("lm_head", "embed_out")
ALIKE = ("phi3", "llama", "qwen2", "qwen3")  # InternVL's decoders, which have Llama-style layers

# --------------------------------------------------------------------------------- reading a config


def class_of(config: Any, name: str) -> Any:
    """transformers' causal LM class for `config`. `name` is its folder or Hub id, for the error."""
    cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    takes_positions = cls and "position_ids" in inspect.signature(cls.forward).parameters
    if not (takes_positions and cls._supports_sdpa and hasattr(config, "hidden_size")):
        fail(
            f"{name} has a {config.model_type} model, which is not a causal language model "
            "with SDPA and position ids; choose another"
        )
    return cls


def longest(config: Any) -> float:
    """The maximum row length. Tree attention has no sliding window, so a row must fit in one."""
    names = ("max_position_embeddings", "sliding_window", "attention_chunk_size")
    return min(getattr(config, name, None) or math.inf for name in names)


def long_rope_limit(config: Any) -> float:
    """The length beyond which Phi-3's LongRoPE changes the frequencies of a whole forward pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return math.inf


def logits(model: Any, hidden: Tensor) -> Tensor:
    """The LM head's output in fp32, scaled and soft-capped as in the model's own forward pass."""
    config = model.config
    scores = model.get_output_embeddings()(hidden).float()
    for name in ("logit_scale", "lm_head_multiplier"):  # Cohere, Falcon-H1
        if factor := getattr(config, name, None):
            scores = scores * factor
    if divisor := getattr(config, "logits_scaling", None):  # Granite
        scores = scores / divisor
    if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
        scores = cap * torch.tanh(scores / cap)
    return scores


def layers_of(model: nn.Module) -> list[nn.Module]:
    layer_class = transformers.GradientCheckpointingLayer
    return [module for module in model.modules() if isinstance(module, layer_class)]


# --------------------------------------------------------------------------- running on packed rows


def attend(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Adapts `tree.attend` to transformers' attention interface. Without a tree, it uses SDPA."""
    if kwargs.get("tree") is None:
        return sdpa_attention_forward(layer, q, k, v, mask, **kwargs)
    if any(kwargs.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("this model's attention is more than a masked softmax")
    q, k, v = (part[0].transpose(0, 1) for part in (q, k, v))
    dropout = [kwargs["dropout"]] if kwargs.get("dropout") else []  # only eager trees take it
    return kwargs["tree"].attend(layer, q, k, v, kwargs.get("scaling"), *dropout)[None], None


transformers.AttentionInterface.register("vltune", attend)
transformers.AttentionMaskInterface.register("vltune", sdpa_mask)


class FusedAttention(nn.Module):
    """The attention of transformers' Llama, Qwen2 or Qwen3, with q, k and v as one matmul."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.head_dim = stock.head_dim
        self.q_proj, self.k_proj, self.v_proj = stock.q_proj, stock.k_proj, stock.v_proj
        self.o_proj = stock.o_proj
        self.q_norm = getattr(stock, "q_norm", nn.Identity())  # only Qwen3 has these two
        self.k_norm = getattr(stock, "k_norm", nn.Identity())
        self.qkv = FusedMatmul()

    def forward(
        self, hidden_states: Tensor, position_embeddings: Any, tree: Any, **_: Any
    ) -> tuple[Tensor, None]:
        cos, sin = (part[0, :, None] for part in position_embeddings)  # (tokens, 1, head_dim)

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return x * cos + torch.cat([-second, first], dim=-1) * sin

        q, k, v = self.qkv(hidden_states[0], self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (part.unflatten(1, (-1, self.head_dim)) for part in (q, k, v))
        attn_out = tree.attend(self, rotate(self.q_norm(q)), rotate(self.k_norm(k)), v)
        return linear(self.o_proj, attn_out.flatten(1))[None], None


class FusedMLP(nn.Module):
    """The gated MLP of the same models, with gate_proj and up_proj as one matmul."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = stock.gate_proj, stock.up_proj
        self.down_proj, self.act_fn = stock.down_proj, stock.act_fn
        self.gate_up = FusedMatmul()

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x[0], self.gate_proj, self.up_proj)
        return linear(self.down_proj, self.act_fn(gate) * up)[None]


def fuse_projections(model: Any) -> None:
    """Fuse the qkv and MLP matmuls of InternVL's decoders. Phi-3's are stored fused already."""
    if why_not_compiled(model) or model.config.model_type == "phi3":
        return
    for layer in model.base_model.layers:
        layer.self_attn = FusedAttention(layer.self_attn)
        layer.mlp = FusedMLP(layer.mlp)


def why_not_compiled(model: Any) -> str:
    """The reason why a model cannot be compiled, or "" if it can."""
    if model.config.model_type in ALIKE and not getattr(model.config, "attention_dropout", 0):
        return ""
    return f"a {model.config.model_type} model runs through transformers' own forward pass"


def inputs(model: Any, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    """The arguments of `decoder`. RoPE is computed outside it, as Phi-3's syncs with the GPU."""
    if why_not_compiled(model):
        return x, positions
    cos, sin = model.base_model.rotary_emb(x, positions.T)
    return x, cos[0], sin[0]


def decoder(model: Any, tree: Any, x: Tensor, *positions: Tensor) -> Tensor:
    """From embeddings to the final hidden states, both (tokens, width)."""
    if vars(model).get("runs_rows_alone"):
        return by_rows(model, tree, x)
    if why_not_compiled(model):
        mask = x.new_ones(1, 1, 1, 1, dtype=torch.bool)  # unused, but transformers would build one
        return run(model, x, positions[0].T, attention_mask=mask, use_cache=False, tree=tree)[0][0]

    x = x[None]
    rotary = tuple(part[None] for part in positions)
    for layer in model.base_model.layers:
        x = tree.run(layer, x, position_embeddings=rotary, attention_mask=None)
    return model.base_model.norm(x[0])


def by_rows(model: Any, tree: Any, x: Tensor) -> Tensor:
    """Unpack the tree, and run each row alone."""
    if isinstance(tree, KVCache):
        return torch.stack(
            [extend(model, *row, tree) for row in zip(tree.requests, x, strict=True)]
        )
    if isinstance(tree, Prefill):
        tree.kept[model] = [x[:, None]]  # the KV cache holds the embeddings in place of keys

    outputs: list[Tensor] = []
    indices = np.zeros(len(x), dtype=np.int64)  # each token's index in the concatenated outputs
    for last in tree.pack.last:
        path = tree.pack.path(last)
        indices[path] = sum(map(len, outputs)) + np.arange(len(path))
        row_x = x.index_select(0, upload(path, x.device))
        positions = torch.arange(len(path), device=x.device)[None]
        outputs.append(run(model, row_x, positions, use_cache=False)[0][0])
    return torch.cat(outputs).index_select(0, upload(indices, x.device))


def extend(model: Any, request: Request, x: Tensor, cache: KVCache) -> Tensor:
    """Decode one more token of a row, which keeps its state in a transformers cache object."""
    x = x[None]
    if request.past is None:
        (embeddings,) = cache.prompts[model]
        x = torch.cat([embeddings[0, 0].index_select(0, upload(request.path, x.device)), x])
    length = len(request.path) + len(request.answer)
    positions = torch.arange(length - len(x), length, device=x.device)[None]
    keyword = cache_keyword(model.base_model)
    output = run(model, x, positions, use_cache=True, **{keyword: request.past})
    request.past = output.get(keyword)
    return output.last_hidden_state[0, -1]


def run(model: Any, x: Tensor, positions: Tensor, **kwargs: Any) -> Any:
    embeddings = x[None].clone()  # some models scale them in place
    return model.base_model(inputs_embeds=embeddings, position_ids=positions, **kwargs)


def cache_keyword(model: Any) -> str:
    """The name of the KV cache argument, which transformers changed after version 5.17."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


# ------------------------------------------------------------------- testing a model on packed rows

ROWS = ([11, 12, 13, 14, 15, 16, 17, 18, 19, 20], [11, 12, 13, 21, 22, 23, 24, 25, 26])
GENERATED = 2  # this many tokens at the end of each row are decoded one at a time


@torch.no_grad()
def try_on_a_tree(model: Any, opts: Options, tolerance: float) -> None:
    """Raise unless two rows with a shared prefix, packed and then decoded, match separate runs."""
    opts = opts.but(device=str(model.device), max_new_tokens=GENERATED + 1, compile=False)
    opts = opts.but(grad_checkpointing=False, eval_batch_size=len(ROWS))
    embed = model.get_input_embeddings()
    runner = DecoderRunner(model, partial(decoder, model), opts)
    prompts = [ids[:-GENERATED] for ids in ROWS]
    pack = packing.merge_rows([packing.Row(Sample((), ()), ids, ids) for ids in prompts])

    def require_close(actual: Tensor, expected: Tensor) -> None:
        if not (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm():
            raise ValueError("the results differ")

    scheduler = Scheduler(runner, [pack], len(ROWS), opts, stops=())
    for moved, tree in scheduler.prefills():
        # Rounding could hide a small leak in the outputs, but not in a gradient that must be 0.
        with torch.enable_grad():
            x = embed(moved.ids).requires_grad_()
            hidden = decoder(model, EagerTree(pack, opts), *inputs(model, x, moved.positions.T))
            (gradient,) = torch.autograd.grad(hidden[-1, 0], x)
        if np.delete(gradient.any(1).tolist(), pack.path(len(x) - 1)).any():
            raise ValueError("information leaks between packed rows")
        hidden = decoder(model, tree, *inputs(model, x, moved.positions.T))
        scheduler.add_prefill(tree, hidden)

    actual = [hidden.index_select(0, upload(pack.path(last), x.device)) for last in pack.last]
    for index in range(-GENERATED, 0):
        for answer, ids in zip(scheduler.answers, ROWS, strict=True):
            answer.append(ids[index])
        scheduler.decode_step(*inputs(model, embed(scheduler.ids), scheduler.positions))
        actual = [
            torch.cat([past, new[None]]) for past, new in zip(actual, scheduler.hidden, strict=True)
        ]

    model.config._attn_implementation = "sdpa"
    for ids, packed in zip(ROWS, actual, strict=True):
        alone = {"input_ids": moved.ids.new_tensor([ids]), "use_cache": False}
        expected = model.base_model(**alone).last_hidden_state[0]
        require_close(packed, expected)
        require_close(logits(model, expected), model(**alone).logits[0])


def choose_way(model: Any, opts: Options) -> None:
    """Run a model on packed rows if that is correct for it, or else row by row, or else fail."""
    kind = model.config.model_type
    is_exact = model.dtype == torch.float32 and model.device.type == "cpu" and not opts.quantize
    for is_alone in (False, True):
        vars(model)["runs_rows_alone"] = is_alone
        model.config._attn_implementation = "sdpa" if is_alone else "vltune"
        try:
            try_on_a_tree(model, opts, tolerance=1e-4 if is_exact else 0.05)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each incompatible model fails in a different way
            reason = in_brief(error)
            continue

        note = f"this {kind} model does not keep packed rows apart, so each row runs alone"
        if is_alone and opts.shard:
            fail(f"{note}; that is incompatible with --shard, so remove that flag")
        if is_alone:
            print0(f"{note}, which is slower")
        return
    fail(
        f"this {kind} model does not give the results of its own forward pass here ({reason}); "
        "choose another --text-model"
    )


def load_decoder(
    config: Any,
    folder: Path | None,
    opts: Options,
    dtype: Any,
    quantize: str | None,
    is_known: bool = False,
    **kwargs: Any,
) -> Any:
    """Load a causal language model, and test it on packed rows unless it `is_known` to work."""
    cls = class_of(config, str(folder))
    on_load = None if opts.shard else quantize  # 4-bit layers cannot run until they are on a device
    model = load_pretrained(cls, folder, opts, dtype, on_load, HEADS, config=config, **kwargs)
    if not is_known and opts.mode != "export":
        choose_way(model, opts)
    if not vars(model).get("runs_rows_alone"):
        model.config._attn_implementation = "vltune"
        fuse_projections(model)
    if quantize and opts.shard:
        quantizing.replace_layers(model, f"(?!{'|'.join(HEADS)})", opts)
    return model


def experts_apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Split transformers' two stacked MoE tensors into the per-expert tensors of a checkpoint."""
    unstacked = {}
    for name, tensor in tensors.items():
        experts, _, kind = name.rpartition(".")
        if not experts.endswith(".experts"):
            unstacked[name] = tensor
            continue
        kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for index, expert in enumerate(tensor):
            for projection, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                unstacked[f"{experts}.{index}.{projection}.weight"] = matrix
    return unstacked


# --------------------------------------------------------------------- loading, and vision encoders


def tower_config(name: str) -> tuple[Any, dict[str, list[float]]]:
    """The config of a --vision-model, and the mean and std of its pixels."""
    config = part_config(name)
    config = getattr(config, "vision_config", config)
    if not re.fullmatch("dinov2.*|vit|(clip|siglip)_vision_model", config.model_type):
        fail(
            f"--vision-model {name} is a {config.model_type} model; "
            "choose a DINOv2, ViT, CLIP or SigLIP"
        )
    return config, pixel_statistics(model_folder(name))


def tower_class(config: Any) -> Any:
    return getattr(transformers, type(config).__name__.replace("Config", "Model"))


def as_dinov2_is_released(name: str) -> str:
    """DINOv2's stored name, which all transformers versions load. They renamed it after 5.17."""
    for new, old in (("q", "query"), ("k", "key"), ("v", "value")):
        name = name.replace(f"attention.{new}_proj", f"attention.attention.{old}")
    return name.replace("attention.o_proj", "attention.output.dense")


def load_tower(config: Any, folder: Path | None, opts: Options, dtype: Any, **kwargs: Any) -> Any:
    """Load a vision encoder, ignoring any classifier, pooler or text encoder stored with it."""
    if config.model_type == "vit":
        kwargs["add_pooling_layer"] = False
    if config.model_type == "dinov2" and not folder:
        stored = kwargs["state_dict"].items()
        kwargs["state_dict"] = {as_dinov2_is_released(name): tensor for name, tensor in stored}
    spare = "^(classifier|pooler|text_|visual_projection|logit_)" if folder else "$^"
    cls = tower_class(config)
    return load_pretrained(cls, folder, opts, dtype, spare=spare, config=config, **kwargs)


def run_tower(tower: Any, pixels: Tensor) -> Tensor:
    """A vision encoder's last hidden states, (images, tokens, width), at any image size."""
    kwargs = {}
    if "interpolate_pos_encoding" in inspect.signature(tower.forward).parameters:
        kwargs["interpolate_pos_encoding"] = True  # the other encoders always interpolate
    return tower(pixels.to(tower.dtype), **kwargs).last_hidden_state


def checkpoint_layers(model: Any) -> None:
    """Enable gradient checkpointing. transformers renamed the method after version 5.17."""
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
    else:
        model.gradient_checkpointing_enable()


def load_pretrained(
    cls: Any,
    folder: Path | None,
    opts: Options,
    dtype: Any,
    quantize: str | None = None,
    keep: Sequence[str] = (),
    spare: str = "$^",
    **kwargs: Any,
) -> Any:
    """`from_pretrained`, but it fails on missing, unexpected or mismatched tensors.

    `keep` names modules not to quantise, and `spare` matches tensors that may go unused. With
    --shard, the weights stay memory-mapped in their stored dtype until `fsdp.place` moves them.
    """
    if dtype == "auto" or opts.shard:
        stored = read_tensors(*weight_files(folder)) if folder else kwargs["state_dict"]
        dtype = max(stored.values(), key=Tensor.numel).dtype  # not always what the config says
    if quantize:
        kwargs["quantization_config"] = quantizing.config_for(quantize, dtype, keep)
    defaults = {
        "attn_implementation": "sdpa",
        "device_map": "cpu" if opts.shard else opts.device,
        "ignore_mismatched_sizes": True,  # so that they are reported, and refused below
        "use_kernels": False,
    }
    model, report = cls.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **defaults | kwargs
    )

    left_over = [name for name in report["unexpected_keys"] if not re.search(spare, name)]
    wrong = [name for name, *_ in report["mismatched_keys"]]
    require_match(folder or "the checkpoint", report["missing_keys"], left_over, wrong)

    if quantize:
        model.apply(quantizing.keep_trainable)
    return model


def freeze_unused(tower: Any) -> None:
    """Freeze weights that do not affect the last hidden states, such as those of a pooling head."""
    unused = r"mask_token|^(vision_model\.)?head\."
    if tower.config.model_type == "clip_vision_model":
        unused += "|post_layernorm"
    for name, weight in tower.named_parameters():
        if re.search(unused, name):
            weight.requires_grad_(False)


def tower_blocks(tower: str) -> str:
    """A regex for the blocks of the vision encoder `tower`, where --lora-vision puts adapters."""
    return rf"{re.escape(tower)}\.(\w+\.)*layers?\.\d+\."


# --------------------------------------------------------------- any language model, on padded rows


def language_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING.get(type(config), None)
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def require_language_model(config: Any, name: str) -> None:
    loader = language_class(config)
    cure = "choose a plain language model, such as an OPT, a Llama or a Flan-T5"

    # transformers has a causal LM class for BERT, but its attention would see the target tokens.
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if loader is None or (is_masked and not config.is_encoder_decoder):
        fail(f"--text-model {name} cannot generate text; {cure}")

    needed = {"inputs_embeds", "attention_mask", cache_keyword(loader)}
    fits = needed <= inspect.signature(loader.forward).parameters.keys()
    if not (fits and loader._supports_sdpa and hasattr(config, "hidden_size")):
        fail(f"--text-model {name} is a {config.model_type} model, which is not supported; {cure}")
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        fail(f"--text-model {name} has no decoder_start_token_id; add it to its config.json")


@torch.no_grad()
def has_plain_head(language: Any) -> bool:
    """Whether a model's logits are just its LM head's output. Some scale or soft-cap them."""
    if language.config.is_encoder_decoder:
        return False
    inputs = {"input_ids": torch.arange(8, device=language.device)[None], "use_cache": False}
    hidden = language.base_model(**inputs).last_hidden_state
    head = language.get_output_embeddings()
    return torch.equal(head(hidden).float(), language(**inputs).logits.float())


def untie_head(model: Any, init_state: InitState) -> None:
    """Untie the embeddings and the LM head if --init trained them separately, as peft does."""
    table = model.language_model.get_input_embeddings().weight
    tied = [name for name, m in model.named_modules() if getattr(m, "weight", None) is table]
    if len(tied) == 2 and not model.language_model.config.is_encoder_decoder:
        tuning.untie(model, init_state, tied[0], tied[1])
        return
    for name in tied if len(tied) > 1 else []:
        if init_state.parts_ways(name, ""):
            cure = "train it again without that module"
            fail(f"{init_state.source} trains {name} separately from its tied embeddings; {cure}")


def keep_t5_finite(language: Any) -> None:
    """Run the output layer of each Flan-T5 feed-forward block in fp32, as it overflows fp16."""

    def in_fp32(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return forward(x.float())

    for name, layer in language.named_modules():
        if name.endswith("DenseReluDense.wo"):
            layer.float()
            layer.forward = partial(in_fp32, layer.forward)

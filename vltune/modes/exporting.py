"""Merges the trained weights into a copy of the pretrained checkpoint, one tensor at a time."""

import math
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vltune.errors import DISK_FULL, fail
from vltune.files import atomic, read_mapping, read_optional, update_json, write_json
from vltune.model import added as added_modules
from vltune.model import pretrained, quantizing
from vltune.model.added import is_added
from vltune.model.pretrained import mapped_anew, require_match
from vltune.model.tensor_files import write_tensors
from vltune.modes.cards import Card, write_card
from vltune.options import DTYPES, Options
from vltune.ranks import print0
from vltune.run import weights
from vltune.run.runs import PARTIAL

WEIGHT_FILES = re.compile(r"\.(safetensors|bin|pth?|h5|msgpack|gguf|onnx|index\.json)$")

Change = Callable[[str, Tensor], Tensor]  # from a stored tensor's name and value to its new value

# ------------------------------------------------------------------------------------ atomic export


@contextmanager
def staged(out: str) -> Iterator[Path]:
    """Yield a temporary folder whose files move to `out` only once the export is complete."""
    target = Path(out).resolve()

    # A folder that is already there may be a mounted volume, which cannot be renamed over.
    is_inside = target.is_dir()
    folder = target / PARTIAL if is_inside else target.with_name(target.name + PARTIAL)
    shutil.rmtree(folder, ignore_errors=True)  # left over from a killed export
    try:
        folder.mkdir(parents=True)
        yield folder
        if is_inside:  # config.json moves last, since nothing loads the folder without it
            for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
                file.replace(target / file.name)
        else:
            folder.replace(target)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        fail(f"the disk is full, so {out} was not written; free some space, or give another --out")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    print0(f"exported to {out}")


# ------------------------------------------------------------------------------------------ tensors


def write_shard(file: Path, layout: dict[str, Tensor], fetch: Callable[[str], Tensor]) -> None:
    """Write one shard. `layout` gives each tensor's shape and dtype, and `fetch` its value."""
    if file.suffix == ".safetensors":
        write_tensors(file, layout, fetch)
        return
    shard = {}
    for name, like in layout.items():
        shard[name] = fetch(name).detach().to(like.dtype, copy=True).contiguous()
    with atomic(file) as opened:
        torch.save(shard, opened)


def copy_release(
    opts: Options, out: Path, change: Change, added: dict[str, Tensor] | None = None
) -> None:
    """Copy --model to `out` a shard at a time, putting each tensor through `change`.

    The tensors in `added` are written too, and replace any of the same name in the checkpoint.
    """
    source = pretrained.model_folder(opts.model, opts.revision, weights=True)
    for file in source.iterdir():
        if file.is_file() and not WEIGHT_FILES.search(file.name):
            shutil.copyfile(file, out / file.name)

    files = pretrained.weight_files(source)
    added = dict(added or {})
    weight_map: dict[str, str] = {}
    size = 0
    for file in files:
        stored = pretrained.read_tensors(file)
        dtypes = {name: tensor.dtype for name, tensor in stored.items()}
        main_dtype = max(stored.values(), key=Tensor.numel).dtype
        for name in list(added):
            if name in stored or file == files[-1]:
                stored[name] = added.pop(name)

        layout = {}
        for name, tensor in stored.items():
            dtype = dtypes.get(name, main_dtype)
            if dtype.is_floating_point:
                dtype = DTYPES.get(opts.dtype, dtype)
            layout[name] = torch.empty(tensor.shape, dtype=dtype, device="meta")
        write_shard(out / file.name, layout, partial(changed, change, stored))
        weight_map |= dict.fromkeys(layout, file.name)
        size += sum(tensor.nbytes for tensor in layout.values())

    unsharded = "model.safetensors" if files[0].suffix == ".safetensors" else "pytorch_model.bin"
    if files[0].name != unsharded:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        write_json(out / f"{unsharded}.index.json", index)
    if opts.dtype in DTYPES:
        replacement = rf'\1"{str(DTYPES[opts.dtype]).removeprefix("torch.")}"'
        config = (out / "config.json").read_text("utf-8-sig")
        config = re.sub(r'("(?:torch_)?dtype":\s*)"\w+"', replacement, config)
        (out / "config.json").write_text(config, "utf-8")


def write_joined(
    out: Path, tensors: dict[str, Tensor], config: dict[str, Any], dtype: Any = None
) -> None:
    """Write a model that was assembled from separate checkpoints. Tied tensors are stored once."""
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    layout = {name: tensors[name].to("meta", dtype) for name in first_names.values()}
    write_tensors(out / "model.safetensors", layout, tensors.__getitem__)
    write_json(out / "config.json", config)


def changed(change: Change, stored: dict[str, Tensor], name: str) -> Tensor:
    return change(name, stored[name])


# ------------------------------------------------------------------------------------------ configs


def untie_config(out: Path) -> None:
    config = read_mapping(out / "config.json")
    for part in (config, config.get("text_config"), config.get("llm_config")):
        if part:
            part["tie_word_embeddings"] = False
    write_json(out / "config.json", config)


def write_generation_config(out: Path, prompter: Any) -> None:
    """Make other software generate as an evaluation does: greedily, to the same stop and length."""
    settings = read_optional(out / "generation_config.json")
    for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_length"):
        settings.pop(name, None)
    settings.pop("_from_model_config", None)

    # Sampling with top_k=1 is not greedy: it still samples among ties, which occur in bf16.
    settings |= {"do_sample": False, "eos_token_id": list(prompter.stops)}
    if prompter.opts.max_new_tokens:
        settings["max_new_tokens"] = prompter.opts.max_new_tokens
    write_json(out / "generation_config.json", settings)

    # A decoder continues from the last position, so in a batch that must not be padding.
    config = read_mapping(out / "config.json")
    if not config.get("text_config", config).get("is_encoder_decoder"):
        update_json(out / "tokenizer_config.json", padding_side="left")
    keep_in_answers(out, set(prompter.added.ids))


def keep_in_answers(out: Path, tokens: set[str]) -> None:
    """Turn special tokens, such as those around a box, into ordinary ones, which servers keep."""
    config = read_optional(out / "tokenizer_config.json")
    roles = config | (
        extra if isinstance(extra := config.get("extra_special_tokens"), dict) else {}
    )
    for name, token in roles.items():
        if name.endswith("_token"):  # such as eos_token
            tokens = tokens - {token.get("content") if isinstance(token, dict) else token}

    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        if not (tokens and (out / name).exists()):
            continue
        content = read_mapping(out / name)
        added = [
            *content.get("added_tokens", ()),
            *content.get("added_tokens_decoder", {}).values(),
        ]
        for token in added:
            token["special"] = token["special"] and token["content"] not in tokens
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(content.get(key), list):
                texts = [t["content"] if isinstance(t, dict) else t for t in content[key]]
                content[key] = [text for text in texts if text not in tokens]
        write_json(out / name, content)


def rounded(exact: Tensor, dtype: torch.dtype, seed: str) -> Tensor:
    """Cast to `dtype` with stochastic rounding.

    Most updates are smaller than one bf16 ULP, so rounding to nearest would drop them.
    """
    if dtype.itemsize >= exact.itemsize:
        return exact
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    parts = []
    for part in exact.flatten().split(2**22):
        near = part.to(dtype)
        error = part - near
        far = near.nextafter((error.sign() * math.inf).nan_to_num().to(dtype))
        takes_far = torch.rand(len(part), generator=generator) * (far - near).abs() < error.abs()
        parts.append(torch.where(takes_far, far, near))
    return torch.cat(parts).view(exact.shape)


class LoraMerger:
    """Merges a run's or an adapter's tensors into base weights, and tracks which are unused."""

    def __init__(self, model: Any, tensors: dict[str, Tensor] | None = None) -> None:
        """`tensors` defaults to those loaded from --init."""
        self.source = model.init_state
        self.tensors = self.source.tensors if tensors is None else tensors
        self.adapter = self.source.adapter
        self.init = self.source.source
        self.opts = model.opts
        self.nested = model.NESTED
        self.quantised = {}
        if self.opts.quantize:
            self.quantised = quantizing.linear_layers(model, model.QUANTISED or model.LAYERS)
        self.unused = set(self.tensors)
        self.same_as: dict[str, str] = {}

    def tie(self, table: str, head: str) -> bool:
        """Tie the LM head to the embeddings and return True, unless they trained separately."""
        if self.source.parts_ways(table, head):
            return False
        self.same_as[f"{head}.weight"] = f"{table}.weight"
        return True

    def take(self, name: str) -> Tensor:
        self.unused.discard(name)
        return mapped_anew(self.tensors[name]).float()

    def merged(self, name: str, stored: Tensor) -> Tensor:
        """Return the trained value of the tensor `name`, given its pretrained value `stored`."""
        name = self.same_as.get(name, name)
        exact = self.exact(name, stored)
        if exact is stored:
            return stored
        return rounded(exact, DTYPES.get(self.opts.dtype, stored.dtype), seed=name)

    def merged_model(
        self, model: Any, stored: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Return a loaded model's merged state dict, in the dtypes of any tensors in `stored`.

        Tied tensors stay tied.
        """
        merged = {}
        for name, weight in model.named_parameters():
            dtype = (stored or {}).get(name, weight).dtype
            merged[weight] = self.merged(name, weight.detach().to(dtype))
        self.require_all_used()
        tensors = model.state_dict(keep_vars=True).items()
        return {name: merged.get(t, t) for name, t in tensors if not is_added(model, name)}

    def as_trained_on(self, module: str, stored: Tensor) -> Tensor:
        """Quantize and dequantize a weight, as QLoRA's adapters were trained on that value."""
        if self.init and (run := weights.run_of(self.init)):
            stored = stored.to(DTYPES[read_mapping(run / "config.json")["dtype"]])
        is_transposed = type(self.quantised[module]).__name__ == "Conv1D"
        weight = stored.T if is_transposed else stored
        weight = quantizing.as_quantised(weight, str(self.opts.quantize), self.nested)
        return weight.T if is_transposed else weight

    def exact(self, name: str, stored: Tensor) -> Tensor:
        """Return the merged tensor in fp32, or `stored` itself if training did not change it."""
        module, _, kind = name.rpartition(".")
        tensor = stored
        if name in self.tensors:
            tensor = self.take(name)
            self.require_shape(name, tensor, stored)
        elif kind == "weight" and module in self.quantised:
            tensor = self.as_trained_on(module, stored)

        if kind == "bias" and f"{module}.lora_B.bias" in self.tensors:
            rank = len(self.tensors[f"{module}.lora_B.weight"].T)
            return tensor + self.take(f"{module}.lora_B.bias") * self.scale(module, rank)
        if kind == "weight" and (update := self.update(module, stored)) is not None:
            self.require_shape(name, update, stored)
            tensor = self.with_magnitudes(module, update.add_(tensor))
        return tensor

    def scale(self, module: str, rank: int) -> float:
        alpha = self.adapter.alpha_pattern.get(module, self.adapter.lora_alpha)
        return alpha / (math.sqrt(rank) if self.adapter.use_rslora else rank)

    def update(self, module: str, stored: Tensor) -> Tensor | None:
        """Return LoRA's update to a module's weight, or None if the module has no adapter."""
        if f"{module}.lora_embedding_A" in self.tensors:
            down, up = (self.take(f"{module}.lora_embedding_{half}") for half in "AB")
            return (down.T @ up.T).mul_(self.scale(module, len(down)))
        if not {f"{module}.lora_A.weight", f"{module}.lora_B.weight"} <= self.tensors.keys():
            return None
        down, up = (self.take(f"{module}.lora_{half}.weight") for half in "AB")
        update = (up.flatten(1) @ down.flatten(1)).mul_(self.scale(module, len(down)))
        if self.adapter.fan_in_fan_out:  # GPT-2 stores its weights transposed
            return update.T
        return update.unflatten(1, down.shape[1:])  # a convolution has more axes

    def with_magnitudes(self, module: str, weight: Tensor) -> Tensor:
        """Apply DoRA's magnitude vector, which sets the norm of each output's weights."""
        name = f"{module}.lora_magnitude_vector.weight"
        if name not in self.tensors:
            return weight
        transposed = self.adapter.fan_in_fan_out or f"{module}.lora_embedding_A" in self.tensors
        axes = [0] if transposed else list(range(1, weight.ndim))
        norms = torch.linalg.vector_norm(weight, dim=axes, keepdim=True)
        return weight * (self.take(name).view_as(norms) / norms)

    def require_shape(self, name: str, tensor: Tensor, stored: Tensor) -> None:
        if tensor.shape != stored.shape:
            require_match(self.init, [], [], [name])

    def require_all_used(self) -> None:
        """Fail if any trained tensor was left out of the export."""
        if self.unused:
            fail(
                f"{len(self.unused)} trained tensors of {self.init} have no place in the export, "
                f"such as {min(self.unused)}; check --model, or keep using the run with --init"
            )


Places = Callable[[str, Tensor], dict[str, Any]]  # the model's names for a stored tensor's rows


def write_merged(
    model: Any,
    out: Path,
    merger: LoraMerger | None = None,
    added: dict[str, Tensor] | None = None,
    fused_places: Places | None = None,
) -> None:
    """Copy --model to `out` with all trained weights merged in.

    `added` are final tensors, under the model's names, that the checkpoint lacks or has in another
    shape. `fused_places` is for a checkpoint in which one tensor holds several of the model's.
    """
    lora = merger or LoraMerger(model)
    stored = pretrained.stored_tensors(model.opts)
    is_tied = model.is_tied({model.current_name(name): t for name, t in stored.items()})

    def places(name: str, tensor: Tensor) -> dict[str, Any]:
        return (
            fused_places(name, tensor) if fused_places else {model.current_name(name): slice(None)}
        )

    names = {ours: name for name, tensor in stored.items() for ours in places(name, tensor)}

    def merged(name: str, tensor: Tensor) -> Tensor:
        parts = places(name, tensor)
        if len(parts) == 1:
            return lora.merged(next(iter(parts)), tensor)
        fused = torch.empty(tensor.shape)
        for ours, rows in parts.items():
            fused[rows] = lora.merged(ours, tensor[rows]).float()
        return fused

    # Another trainer's adapter may have trained the tied embeddings and LM head separately.
    finished = dict(added or {})
    is_untied = is_tied and not lora.tie(model.EMBEDDINGS, model.HEAD)
    if is_untied:
        table, head = f"{model.EMBEDDINGS}.weight", f"{model.HEAD}.weight"
        finished[head] = lora.merged(head, stored[names.get(head, names[table])])
    finished = {names.get(ours, ours): tensor for ours, tensor in finished.items()}

    def change(name: str, tensor: Tensor) -> Tensor:
        return tensor if name in finished else merged(name, tensor)

    copy_release(lora.opts, out, change, finished)
    lora.require_all_used()
    if is_untied:
        untie_config(out)


def export(model: Any, prompter: Any, out: Path, merger: LoraMerger | None = None) -> Card:
    """The default export: write the merged weights, the processor and the generation config."""
    write_merged(model, out, merger)
    prompter.save(out)
    write_generation_config(out, prompter)
    return Card(is_served=True)


def write_export(prompter: Any, model_class: Any, write: Callable[..., Card] | None) -> None:
    """--mode export. `write` is a script's replacement for `export`, if it has one."""
    opts = prompter.opts
    opts.is_frozen = True
    with staged(opts.out) as folder:
        model = model_class.load(opts, weights=False)
        modules = added_modules.export(model, folder)
        card = (write or export)(model, prompter, folder)
        if modules:
            limit = f"Only the script that defines {', '.join(modules)} loads {added_modules.FILE}."
            card = card._replace(limits=[*card.limits, limit])
        write_card(folder, prompter, card)

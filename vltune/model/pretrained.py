"""Pretrained checkpoints: finding their files, and loading them strictly."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from vltune.downloads import snapshot
from vltune.errors import fail
from vltune.files import read_mapping, read_optional
from vltune.options import DTYPES, Options
from vltune.progress import Bar

Statistics = dict[str, list[float]]  # the mean and std of each RGB channel, on a scale of 0 to 1
HALVES = {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]}
CLIP = {"mean": [0.48145466, 0.4578275, 0.40821073], "std": [0.26862954, 0.26130258, 0.27577711]}
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.py", "*.jinja", "*.md", "LICEN*", "added_*.pt")
FAMILIES = {  # from a regex for the start of a model_type to the script that trains it
    "smolvlm|idefics3": "smolvlm",
    "qwen3_(vl|5)": "qwen3vl",
    "qwen2(_5)?_vl": "qwen2vl",
    "internvl|vltune_joined": "internvl",
    "(vltune-)?blip-2": "blip2",
    "chatglm": "visualglm",
    "internlmxcomposer2": "xcomposer",
}

stored_at = WeakTensorKeyDictionary()  # the file and name of each memory-mapped tensor

# -------------------------------------------------------------------------------------------- files


def model_folder(name: str, revision: str | None = None, weights: bool = False) -> Path:
    """A local folder, or a Hub model's snapshot: its small files, and its weights if requested."""
    folder = Path(name)
    if folder.is_absolute() and not folder.exists():
        fail(f"the model {name} does not exist; if it has moved, give its new folder")
    if not folder.is_dir():
        repository, _, commit = name.partition("@")  # as a run records a part of its model
        folder = snapshot(repository, commit or revision, SMALL_FILES, "model")
        for pattern in ("*.safetensors", "pytorch_model*.bin") if weights else ():
            # The folder's name is its commit. The client would warn if no file at all matched.
            snapshot(repository, folder.name, (pattern, "config.json"), "model")
            if any(folder.glob(pattern)):
                break

    config = read_optional(folder / "config.json")
    if not config or "format_version" in config:
        signs = ("config.json", "adapter_config.json", "tensors.json")
        is_run = any((folder / name).exists() for name in signs)
        cure = "give a run or an adapter as --init" if is_run else "give the checkpoint's folder"
        fail(f"{name} has no config.json of a model; {cure}")
    for part in (config, config.get("text_config") or {}, config.get("llm_config") or {}):
        if stored := part.get("quantization_config"):
            method = str(stored.get("quant_method", "bitsandbytes"))
            fail(
                f"{name} is stored quantised ({method.upper() if len(method) < 5 else method}), "
                "so LoRA cannot be merged into it; use the unquantised model with --quantize 4bit"
            )
    if weights:
        weight_files(folder)
    return folder


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        shards = read_optional(folder / f"{name}.index.json").get("weight_map", {}).values()
        files = sorted({folder / Path(shard).name for shard in shards})
        missing = [file for file in files if not file.exists()]
        if len(missing) < len(files):  # a checkpoint may index both formats, but hold only one
            if missing:
                fail(f"the shard {missing[0]} is missing; download or copy the model again")
            return files
    fail(
        f"{folder} has no weights (model.safetensors, pytorch_model.bin or their shards); "
        "download or copy it again"
    )


def read_tensors(*files: Path) -> dict[str, Any]:
    """Memory-map the tensors of these files. Pickles are loaded with `weights_only`."""
    tensors: dict[str, Any] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                for name, tensor in safetensors.torch.load_file(file).items():
                    stored_at[tensor] = file, name
                    tensors[name] = tensor
            else:
                can_map = zipfile.is_zipfile(file)
                tensors |= torch.load(file, map_location="cpu", weights_only=True, mmap=can_map)
        except Exception as error:  # each format has its own errors
            fail(
                f"{file} is damaged, or holds more than tensors ({type(error).__name__}); "
                "download or copy it again"
            )
    return tensors


def stored_tensors(opts: Options) -> dict[str, Tensor]:
    """The memory-mapped tensors of --model."""
    return read_tensors(*weight_files(model_folder(opts.model, opts.revision, weights=True)))


def mapped_anew(tensor: Tensor) -> Tensor:
    """Map a tensor of `read_tensors` again on its own, so that freeing it releases its pages."""
    if tensor not in stored_at or tensor._version:  # it is not from a file, or has been changed
        return tensor
    file, name = stored_at[tensor]
    with safetensors.safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


def deferred(shape: Sequence[int], make: Callable[[], Tensor]) -> Tensor:
    """A placeholder that takes no memory. `made` computes it when it is moved to its device."""
    stand_in = torch.tensor(torch.nan).expand(*shape)
    vars(stand_in.untyped_storage())["make"] = make
    return stand_in


def made(tensor: Tensor) -> Tensor:
    """Materialize a `deferred` tensor. Any other tensor is returned unchanged."""
    make = getattr(tensor.untyped_storage(), "make", None)
    return make() if make else tensor


def read_config(folder: Path) -> Any:
    """Read a config with `AutoConfig`, and fail if the model needs remote code."""
    kind = read_mapping(folder / "config.json").get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        fail(
            f"{folder} is a {kind} model, which needs remote code; choose one that transformers has"
        )
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def script_for(model_type: object) -> str:
    """The advice to print when a model was given to the wrong script."""
    for start, family in FAMILIES.items():
        if re.match(start, str(model_type)):
            return f"use train_{family}.py"
    return "no script here supports it"


def part_config(name: str) -> Any:
    return read_config(model_folder(name))


def processor_settings(folder: Path, kind: str = "image") -> dict[str, Any]:
    """The image or video settings, which transformers 5 nests in processor_config.json."""
    file = "preprocessor_config.json" if kind == "image" else f"{kind}_preprocessor_config.json"
    nested = read_optional(folder / "processor_config.json").get(f"{kind}_processor")
    return nested or read_optional(folder / file)


def pixel_statistics(folder: Path, usual: Statistics = HALVES) -> Statistics:
    """The checkpoint's pixel mean and std, or `usual` if it states none."""
    settings = processor_settings(folder)
    return {name: settings.get(f"image_{name}", value) for name, value in usual.items()}


# ------------------------------------------------------------------------------------------ loading


def require_match(
    source: object, missing: Collection[Any], left_over: Collection[Any], wrong: Collection[Any]
) -> None:
    """Fail if any tensors are missing, unexpected or of the wrong shape."""
    if any(".lora_" in name and ".default." in name for name in left_over):
        fail(f"{source} holds unmerged LoRA weights; merge them with peft's merge_and_unload first")
    problems = {"missing": missing, "left over": left_over, "of the wrong shape": wrong}
    for problem, names in problems.items():
        if names:
            cure = "check --model and the options that change the architecture"
            if problem == "missing":
                cure += '. For a module that you added, `part_of` has to return "added"'
            found = f"{len(names)} tensors are {problem}, such as {min(names)}"
            fail(f"{source} does not fit the model: {found}; {cure}")


def storage(opts: Options) -> tuple[Any, str | None]:
    """The dtype of the frozen weights, and how they are quantised."""
    dtype = DTYPES.get(opts.dtype, "auto")
    if opts.mode == "export":
        return dtype, None  # adapters merge into the unquantised weights
    if opts.quantize and opts.tune == "full":
        fail("quantised weights cannot train; give --quantize none, or use --tune lora")
    if opts.quantize == "8bit" and opts.shard:
        fail("8-bit weights cannot be sharded; use --quantize 4bit")
    if opts.quantize and opts.shard and torch.__version__ < "2.13":
        fail("--shard would corrupt 4-bit weights before torch 2.13; upgrade torch")
    return dtype, opts.quantize


def load_strictly(module: nn.Module, tensors: dict[str, Tensor], source: object) -> None:
    state = module.state_dict()
    wrong = [key for key in state.keys() & tensors.keys() if state[key].shape != tensors[key].shape]
    require_match(source, state.keys() - tensors.keys(), tensors.keys() - state.keys(), wrong)
    module.load_state_dict(tensors)


def put_weight(module: nn.Module, name: str, tensor: Tensor, device: str | None) -> None:
    """Set a frozen parameter. A bitsandbytes layer quantises it when it is moved to `device`."""
    old = getattr(module, name)
    kwargs = {}
    if type(old).__name__ == "Params4bit":
        kwargs = {
            "quant_type": "nf4",
            "compress_statistics": old.compress_statistics,
            "module": module,
        }
    weight = type(old)(tensor, requires_grad=False, **kwargs)
    if device:
        weight = weight.to(device)
    if not isinstance(weight, nn.Parameter):
        weight = nn.Parameter(weight, requires_grad=False)
    setattr(module, name, weight)


def load_weights(model: nn.Module, stored: dict[str, Tensor], opts: Options, spare: str) -> None:
    """Fill a model's meta parameters, strictly. `spare` matches tensors that may go unused."""
    aliases = defaultdict(list)  # each weight's names, of which a tied weight has several
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.is_meta:  # a module that the script has added is initialised already
            aliases[weight].append(name)
    wanted = {names[0]: weight for weight, names in aliases.items()}
    known = {name for names in aliases.values() for name in names}
    left_over = [name for name in stored.keys() - known if not re.search(spare, name)]
    wrong = [
        name for name in wanted.keys() & stored.keys() if wanted[name].shape != stored[name].shape
    ]
    require_match(opts.model, wanted.keys() - stored.keys(), left_over, wrong)

    dtype, _ = storage(opts)
    device = None if opts.shard else opts.device  # `fsdp.apply_fsdp` moves the weights later
    with Bar("loading tensor", len(aliases)) as bar:
        for first, *others in aliases.values():
            tensor = mapped_anew(stored.pop(first))
            if tensor.ndim < 2:
                # Norms and biases stay in fp32. Without a copy, each would keep its shard mapped.
                tensor = tensor.to(torch.float32, copy=True)
            elif not opts.shard:
                tensor = made(tensor).to(dtype)
            owner, _, name = first.rpartition(".")
            put_weight(model.get_submodule(owner), name, tensor, device)
            for owner, _, name in (other.rpartition(".") for other in others):
                setattr(model.get_submodule(owner), name, model.get_parameter(first))
            bar.update()


def on_meta(model_class: Any, opts: Options) -> Any:
    """Build a script's model on the meta device."""
    with torch.device("meta"):
        return model_class(opts)


def tie_head(model: Any, stored: dict[str, Tensor]) -> None:
    if model.is_tied(stored):
        model.get_submodule(model.HEAD).weight = model.get_submodule(model.EMBEDDINGS).weight


def is_tied(config: Any, stored: dict[str, Tensor], table: str, head: str) -> bool:
    """Whether the LM head is tied to the embeddings. A stored head that differs is never tied."""
    parts = config, getattr(config, "text_config", None)
    has_flag = any(getattr(part, "tie_word_embeddings", False) for part in parts)
    out = stored.get(f"{head}.weight")
    return has_flag and (out is None or torch.equal(out, stored.get(f"{table}.weight", out[:0])))


def stack_experts(stored: dict[str, Tensor], model: nn.Module) -> None:
    """Stack MoE weights as the model does. Checkpoints may store them per expert, or transposed."""
    for name, weight in model.named_parameters():
        experts, _, kind = name.rpartition(".")
        if not experts.endswith(".experts"):
            continue
        kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        keys = [f"{experts}.{n}.{proj}.weight" for n in range(len(weight)) for proj in kinds]
        if all(part in stored for part in keys):
            parts = [stored.pop(part) for part in keys]
            shape = len(weight), len(kinds) * parts[0].shape[0], parts[0].shape[1]
            stored[name] = deferred(shape, partial(stacked, parts, shape))
        elif name in stored and stored[name].shape != weight.shape:
            stored[name] = deferred(stored[name].mT.shape, partial(transposed, stored[name]))


def stacked(parts: list[Tensor], shape: Sequence[int]) -> Tensor:
    return torch.cat([mapped_anew(part) for part in parts]).view(*shape)


def transposed(stack: Tensor) -> Tensor:
    return mapped_anew(stack).mT.contiguous()


def resize_position_table(table: Tensor, side: int) -> Tensor:
    """Interpolate (1 + patches, width) position embeddings, keeping the class token's row."""
    if len(table) == 1 + side**2:
        return table
    old_side = round((len(table) - 1) ** 0.5)
    grid = table[1:].float().T.unflatten(1, (old_side, old_side))  # (width, side, side)
    grid = nn.functional.interpolate(grid[None], (side, side), mode="bicubic", align_corners=False)
    return torch.cat([table[:1], grid[0].flatten(1).T.to(table.dtype)])

"""Write a small random model in a pretrained checkpoint's format, with a tokenizer for your data.

python tools/random_model.py qwen2vl --data train.jsonl --out small --width 128 --layers 3
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import sentencepiece
import tokenizers
import torch
import transformers
from torch import Tensor, nn

if not __package__:  # in a checkout, which need not be installed
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import vltune.train_internvl as train_internvl
import vltune.train_visualglm as train_visualglm
import vltune.train_xcomposer as train_xcomposer

from vltune import files
from vltune.data import dataset
from vltune.errors import fail
from vltune.model import tensor_files
from vltune.model.vocabulary import sentence_pieces
from vltune.modes import exporting
from vltune.options import Options

QWEN_TOKENS = (
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start "
    "quad_end vision_start vision_end vision_pad image_pad video_pad"
)
PROMPT_WORDS = 100 * [
    "system\nYou are a helpful assistant.",
    "user\nDescribe this image.",
    "assistant\n",
]

# --------------------------------------------------------------------------------------- tokenizers


def write_bpe(
    folder: Path, texts: Sequence[str], size: int, special: Sequence[str]
) -> dict[str, int]:
    """Train a byte-level BPE like Qwen2's. Returns the special tokens' ids, which come last."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    corpus = [*texts, *PROMPT_WORDS]
    bpe.train_from_iterator(corpus, size - len(special), min_frequency=1, show_progress=False)
    bpe.save_model(str(folder))

    ids = {token: bpe.get_vocab_size() + i for i, token in enumerate(special)}
    added = {}
    for token, number in ids.items():
        added[number] = {"content": token, "special": True, "normalized": False}
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": added,
        "eos_token": "<|im_end|>" if "<|im_end|>" in ids else special[0],
        "pad_token": special[0],
        "unk_token": None,
    }
    files.write_json(folder / "tokenizer_config.json", config)
    return ids


def write_pieces(file: Path, texts: Sequence[str], size: int, **how: Any) -> Any:
    with file.open("wb") as writer:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=writer,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            minloglevel=2,
            **how,
        )
    return sentence_pieces(file)


# ------------------------------------------------------------------------------------------ weights


def encoder_sizes(width: int, layers: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": 4,
        "num_hidden_layers": layers,
    }


def decoder_sizes(width: int, layers: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
    }


def initialised(model: nn.Module) -> dict[str, Tensor]:
    """Scale the initial matrices by fan-in. With std 0.02, a narrow model ignores its image."""
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            tensor.normal_(std=(2 * tensor[0].numel()) ** -0.5)
        elif "bias" in name:
            tensor.zero_()
    return tensors


def save(tensors: dict[str, Tensor], file: Path) -> None:
    """Tensors on the meta device become a sparse file of bf16 zeros, which takes no space."""
    if not any(tensor.is_meta for tensor in tensors.values()):
        exporting.write_shard(file, tensors, tensors.__getitem__)
        return
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    with file.with_name("model.safetensors").open("wb") as sparse:
        sparse.write(tensor_files.safetensors_header(tensors))
        sparse.truncate(sparse.tell() + sum(tensor.nbytes for tensor in tensors.values()))


def save_stock(model: Any, folder: Path) -> None:
    if model.device.type == "meta":
        model.config.save_pretrained(folder)
        save(dict(model.named_parameters()), folder / "model.safetensors")
    else:
        model.save_pretrained(folder)


# ----------------------------------------------------------------------------------------- families
# `sizes` overrides the decoder's config, and `sizes["vision_config"]` the vision encoder's.


def smolvlm(
    folder: Path, texts: Sequence[str], width: int, layers: int, vocabulary: int, **sizes: Any
) -> None:
    tiles = [f"<row_{y}_col_{x}>" for y in range(1, 7) for x in range(1, 7)]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<global-img>", *tiles]
    special += ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    ids = write_bpe(folder, [*texts, *100 * ["User: Assistant:"]], vocabulary, special)
    files.update_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    transformers.GPT2Tokenizer.from_pretrained(folder).save_pretrained(folder)

    tower = encoder_sizes(width, layers) | {"image_size": 32, "patch_size": 8}
    tower |= sizes.pop("vision_config", {})
    factor = sizes.pop("scale_factor", 2)
    text = decoder_sizes(width, layers) | {"vocab_size": max(ids.values()) + 1}
    text |= {"model_type": "llama", "rope_theta": 1e5, "pad_token_id": ids["<|im_end|>"]} | sizes
    config = transformers.Idefics3Config(
        vision_config=tower,
        text_config=text,
        scale_factor=factor,
        image_token_id=ids["<image>"],
        pad_token_id=ids["<|im_end|>"],
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    initialised(model)
    save_stock(model, folder)

    side = tower["image_size"]
    pixels: Any = {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
    pixels["image_processor_type"] = "Idefics3ImageProcessor"
    files.write_json(folder / "preprocessor_config.json", pixels)
    slots = (side // tower["patch_size"] // factor) ** 2
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": slots}
    files.write_json(folder / "processor_config.json", processor)


def qwen2vl(
    folder: Path, texts: Sequence[str], width: int, layers: int, vocabulary: int, **sizes: Any
) -> None:
    ids = write_bpe(folder, texts, vocabulary, [f"<|{name}|>" for name in QWEN_TOKENS.split()])
    tower = {"depth": layers, "embed_dim": width, "num_heads": 4, "mlp_ratio": 4}
    tower |= {"hidden_size": width} | sizes.pop("vision_config", {})
    text = decoder_sizes(width, layers) | {"vocab_size": max(ids.values()) + 1}
    text |= {"tie_word_embeddings": True} | sizes

    # M-RoPE divides a head's frequencies between time, rows and columns.
    frequencies = text["hidden_size"] // text["num_attention_heads"] // 2
    time, rows = frequencies // 4, frequencies * 3 // 8
    config = text | {
        "model_type": "qwen2_vl",
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "vision_config": tower,
        "rope_theta": 1e4,
        "rope_scaling": {"type": "mrope", "mrope_section": [time, rows, frequencies - time - rows]},
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|im_end|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "torch_dtype": "float32",
    }
    files.write_json(folder / "config.json", config)
    stock_config = transformers.AutoConfig.from_pretrained(folder)
    save_stock(transformers.Qwen2VLForConditionalGeneration(stock_config), folder)
    files.write_json(folder / "config.json", config)  # again, flat as in the real checkpoint

    pixels: Any = {"min_pixels": 56 * 56, "max_pixels": 12845056}
    pixels["image_processor_type"] = "Qwen2VLImageProcessor"
    files.write_json(folder / "preprocessor_config.json", pixels)


def qwen3vl(
    folder: Path, texts: Sequence[str], width: int, layers: int, vocabulary: int, **sizes: Any
) -> None:
    """The layout of Qwen3-VL Instruct."""
    special = [f"<|{name}|>" for name in QWEN_TOKENS.split()] + ["<think>", "</think>"]
    ids = write_bpe(folder, texts, vocabulary, special)
    transformers.Qwen2Tokenizer.from_pretrained(folder).save_pretrained(folder)  # as tokenizer.json
    kind = sizes.pop("model_type", "qwen3_vl")
    tower: Any = {"depth": layers, "hidden_size": width, "intermediate_size": 4 * width}
    tower |= {"num_heads": 4, "patch_size": 16, "num_position_embeddings": 64}
    tower["deepstack_visual_indexes"] = [0] if kind == "qwen3_vl" else []
    tower |= sizes.pop("vision_config", {})

    text = decoder_sizes(width, layers) | {"vocab_size": max(ids.values()) + 1}
    text |= {"tie_word_embeddings": True, "eos_token_id": ids["<|im_end|>"]} | sizes
    text.setdefault("head_dim", text["hidden_size"] // text["num_attention_heads"])
    rotated = text.pop("partial_rotary_factor", 1.0)
    frequencies = int(text["head_dim"] * rotated) // 2
    third = frequencies // 3
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [frequencies - 2 * third, third, third],
        "partial_rotary_factor": rotated,
    }

    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text,
        vision_config=tower | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text["tie_word_embeddings"],
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
    )
    save_stock(transformers.AutoModelForImageTextToText.from_config(config), folder)

    pixels: Any = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pixels |= {"processor_class": "Qwen3VLProcessor"}
    image: Any = {"size": {"shortest_edge": 64 * 64, "longest_edge": 16777216}}
    image |= {"image_processor_type": "Qwen2VLImageProcessorFast"}
    video: Any = {"size": {"shortest_edge": 64 * 64, "longest_edge": 25165824}}
    video |= {"video_processor_type": "Qwen3VLVideoProcessor"}
    files.write_json(folder / "preprocessor_config.json", pixels | image)
    files.write_json(folder / "video_preprocessor_config.json", pixels | video)


def qwen3_5(
    folder: Path, texts: Sequence[str], width: int, layers: int, vocabulary: int, **sizes: Any
) -> None:
    """Qwen3.5's layout: every fourth layer is full attention, counted from the last."""
    count = sizes.get("num_hidden_layers", layers)
    kinds = ["linear_attention" if i % 4 else "full_attention" for i in reversed(range(count))]
    defaults = {"model_type": "qwen3_5", "layer_types": kinds, "partial_rotary_factor": 0.5}
    defaults |= {"linear_num_key_heads": 2, "linear_key_head_dim": width // 4}
    defaults |= {"linear_num_value_heads": 4, "linear_value_head_dim": width // 4}
    qwen3vl(folder, texts, width, layers, vocabulary, **defaults | sizes)


def internvl(
    folder: Path, texts: Sequence[str], width: int, layers: int, vocabulary: int, **sizes: Any
) -> None:
    """InternVL2-1B's layout. The tensors are written under the original names."""
    tags = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>"]
    ids = write_bpe(folder, [*texts, *[train_internvl.SYSTEM_2] * 100], vocabulary, tags)
    tower = encoder_sizes(width, layers) | {"image_size": 56, "patch_size": 14}
    tower |= {"layer_norm_eps": 1e-6, "qkv_bias": True} | sizes.pop("vision_config", {})
    text = decoder_sizes(width, layers) | {"vocab_size": max(ids.values()) + 1}
    text |= {"model_type": "qwen2"} | sizes
    config: Any = {"model_type": "internvl_chat", "template": "Hermes-2"}
    files.write_json(folder / "config.json", config | {"llm_config": text, "vision_config": tower})

    vit_dim, mlp_dim = tower["hidden_size"], tower["intermediate_size"]
    projector = nn.Sequential(
        nn.LayerNorm(4 * vit_dim), nn.Linear(4 * vit_dim, width), nn.GELU(), nn.Linear(width, width)
    )
    modules = {
        "mlp1": projector,
        "language_model": transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**text)),
        "vision_model.embeddings.patch_embedding": nn.Conv2d(3, vit_dim, 14, 14),
    }
    patches = (tower["image_size"] // 14) ** 2
    tensors = {
        "vision_model.embeddings.class_embedding": torch.zeros(1, 1, vit_dim),
        "vision_model.embeddings.position_embedding": 0.02 * torch.randn(1, 1 + patches, vit_dim),
    }
    for depth in range(tower["num_hidden_layers"]):
        layer = f"vision_model.encoder.layers.{depth}"
        modules[f"{layer}.attn.qkv"] = nn.Linear(vit_dim, 3 * vit_dim)
        modules[f"{layer}.attn.proj"] = nn.Linear(vit_dim, vit_dim)
        modules[f"{layer}.norm1"] = nn.LayerNorm(vit_dim)
        modules[f"{layer}.mlp.fc1"] = nn.Linear(vit_dim, mlp_dim)
        modules[f"{layer}.mlp.fc2"] = nn.Linear(mlp_dim, vit_dim)
        modules[f"{layer}.norm2"] = nn.LayerNorm(vit_dim)
        tensors[f"{layer}.ls1"] = torch.ones(vit_dim)
        tensors[f"{layer}.ls2"] = torch.ones(vit_dim)

    for path, module in modules.items():
        tensors |= {f"{path}.{name}": value for name, value in initialised(module).items()}
    save(tensors, folder / "model.safetensors")


def blip2(
    folder: Path, texts: Sequence[str], width: int, layers: int, vocabulary: int, **sizes: Any
) -> None:
    """The layout of blip2-itm-vit-g, which has no caption head."""
    pieces = tokenizers.BertWordPieceTokenizer()
    pieces.train_from_iterator(texts, vocabulary, min_frequency=1, show_progress=False)
    pieces.save_model(str(folder))
    files.write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})

    tower = encoder_sizes(width, layers) | {"image_size": 56, "initializer_range": 0.02}
    tower |= sizes.pop("vision_config", {})
    qformer = {name: sizes.pop(name, size) for name, size in encoder_sizes(width, layers).items()}
    qformer |= {"vocab_size": pieces.get_vocab_size() + 1, "use_qformer_text_input": True}
    sizes = {"num_query_tokens": 4, "image_text_hidden_size": 32} | sizes
    config = transformers.Blip2Config(vision_config=tower, qformer_config=qformer, **sizes)

    model = transformers.Blip2ForImageTextRetrieval(config)
    initialised(model)
    save_stock(model, folder)


def visualglm(
    folder: Path, texts: Sequence[str], width: int, layers: int, vocabulary: int, **sizes: Any
) -> None:
    pieces = write_pieces(
        folder / "ice_text.model",
        [*texts, *["<img>", "</img>问：", "答："] * 100],
        vocabulary,
        pad_id=3,
        control_symbols=["[gMASK]", "<sop>", "<eop>"],
        user_defined_symbols=["<n>", "<|tab|>"],
    )
    shared: Any = {"hidden_size": width, "num_layers": layers, "num_attention_heads": 4}
    shared["layernorm_epsilon"] = 1e-5
    tower = shared | {"image_size": [56, 56], "patch_size": 14, "max_sequence_length": 17}
    tower |= sizes.pop("vision_config", {})
    qformer = shared | {"cross_attn_hidden_size": tower["hidden_size"]}
    qformer |= sizes.pop("qformer_config", {})
    qformer["is_decoder"] = [depth % 2 == 0 for depth in range(qformer["num_layers"])]
    config = shared | {
        "model_type": "chatglm",
        "vocab_size": pieces.vocab_size(),
        "image_length": 4,
        "pad_token_id": 3,
        "gmask_token_id": pieces["[gMASK]"],
        "bos_token_id": pieces["<sop>"],
        "eos_token_id": pieces["<eop>"],
        "eva_config": tower,
        "qformer_config": qformer,
    }
    files.write_json(folder / "config.json", config | sizes)

    opts = train_visualglm.Options(model=str(folder))
    tensors = initialised(train_visualglm.Model(opts))
    tensors["lm_head.weight"] = tensors["transformer.word_embeddings.weight"]
    save(tensors, folder / "pytorch_model.bin")


def xcomposer(
    folder: Path, texts: Sequence[str], width: int, layers: int, vocabulary: int, **sizes: Any
) -> None:
    pieces = write_pieces(
        folder / "tokenizer.model",
        [*texts, *PROMPT_WORDS],
        vocabulary,
        user_defined_symbols=[train_xcomposer.START, train_xcomposer.END, "\n"],
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    tower = encoder_sizes(width, layers) | {"image_size": 56} | sizes.pop("vision_config", {})
    clip = transformers.CLIPVisionConfig(**tower | {"patch_size": 14, "num_attention_heads": 16})
    config = decoder_sizes(width, layers) | {
        "model_type": "internlmxcomposer2",
        "vocab_size": pieces.vocab_size(),
        "img_size": clip.image_size,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "bias": False,
    }
    files.write_json(folder / "config.json", config | sizes)

    implied = {"tower": clip, "plora_rank": width // 16, "plora_dropout": 0, "stored_cross": False}
    implied["crosses"] = False

    # The script reads some sizes from the weights, which do not exist yet.
    checkpoint: Any = folder, SimpleNamespace(**config | sizes, **implied), {}
    opts: Any = SimpleNamespace(checkpoint=checkpoint)
    model = train_xcomposer.Model(opts)
    save(initialised(model), folder / "pytorch_model.bin")


WRITERS = smolvlm, qwen2vl, qwen3vl, qwen3_5, internvl, blip2, visualglm, xcomposer
FAMILIES = {writer.__name__: writer for writer in WRITERS}


def script_of(family: str) -> str:
    return "train_qwen3vl" if family == "qwen3_5" else f"train_{family}"


def write(
    family: str,
    folder: Path,
    data: Sequence[Path],
    width: int = 64,
    layers: int = 2,
    vocabulary: int = 2000,
    **sizes: Any,
) -> Path:
    """Write a checkpoint. Under `torch.device("meta")`, its weights are a sparse file of zeros."""
    opts = Options().but(reads=("objects", "videos", "reasoning", "tools"))
    texts = []
    for path in data:
        samples, _ = dataset.read_samples(str(path), opts, ["train", "test"])
        texts += [turn.content.replace("<image>\n", "") for row in samples for turn in row.turns]

    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    FAMILIES[family](folder, list(filter(None, texts)), width, layers, vocabulary, **sizes)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="the tokenizer's text")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--width", type=int, default=64, help="vision and decoder hidden size")
    parser.add_argument("--layers", type=int, default=2, help="vision and decoder depth")
    args = parser.parse_args()
    if args.out.exists():
        fail(f"{args.out} exists; give a new folder as --out")
    if args.width < 32 or args.width % 32 or args.layers < 1:
        fail("--width must be a multiple of 32, and --layers at least 1")
    print(write(args.family, args.out, args.data, args.width, args.layers))


if __name__ == "__main__":
    main()

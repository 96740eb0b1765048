"""Write a small checkpoint with random weights in a release's layout, with a tokenizer learnt from your data.

python tools/random_model.py qwen2vl --data train.jsonl --out small --width 128 --layers 3
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common

QWEN_TOKENS = "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end "
QWEN_TOKENS += "vision_start vision_end vision_pad image_pad video_pad"
PROMPT_WORDS = ["system\nYou are a helpful assistant.", "user\nDescribe this image.", "assistant\n"] * 100


def write_bpe(folder: Path, texts: Sequence[str], size: int, special: Sequence[str]) -> dict[str, int]:
    """Qwen2's kind of tokenizer. Returns the ids of the special tokens, which come last."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([*texts, *PROMPT_WORDS], size - len(special), min_frequency=1, show_progress=False)
    bpe.save_model(str(folder))
    ids = {token: bpe.get_vocab_size() + i for i, token in enumerate(special)}
    added = {i: {"content": token, "special": True, "normalized": False} for token, i in ids.items()}
    roles = {"eos_token": "<|im_end|>" if "<|im_end|>" in ids else special[0], "pad_token": special[0], "unk_token": None}
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added, **roles}
    common.write_json(folder / "tokenizer_config.json", config)
    return ids


def decoder_sizes(width: int, layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32768}


def qwen2vl(folder: Path, texts: Sequence[str], width: int, layers: int, vocabulary: int, **sizes: Any) -> None:
    ids = write_bpe(folder, texts, vocabulary, [f"<|{name}|>" for name in QWEN_TOKENS.split()])
    tower = {"depth": layers, "embed_dim": width, "num_heads": 4, "mlp_ratio": 4, "hidden_size": width}
    config = decoder_sizes(width, layers) | {"vocab_size": max(ids.values()) + 1, "tie_word_embeddings": True} | sizes
    quarter = config["hidden_size"] // config["num_attention_heads"] // 8  # of a head's rotary frequencies
    config |= {
        "model_type": "qwen2_vl",
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "vision_config": tower | sizes.get("vision_config", {}),
        "rope_theta": 1e4,
        "rope_scaling": {"type": "mrope", "mrope_section": [quarter, quarter * 3 // 2, 3 * quarter - quarter * 3 // 2]},
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|im_end|>"],
        "torch_dtype": "float32",
    }
    names = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
    config |= {f"{key}_token_id": ids[f"<|{name}|>"] for key, name in names.items()}
    common.write_json(folder / "config.json", config)
    model = transformers.Qwen2VLForConditionalGeneration(transformers.AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)
    common.write_json(folder / "config.json", config)  # flat, as released
    pixels = {"min_pixels": 56 * 56, "max_pixels": 12845056, "image_processor_type": "Qwen2VLImageProcessor"}
    common.write_json(folder / "preprocessor_config.json", pixels)


FAMILIES = {"qwen2vl": qwen2vl}


def write(family: str, folder: Path, data: Sequence[Path], width: int = 64, layers: int = 2, vocabulary: int = 2000,
          **sizes: Any) -> Path:  # fmt: skip
    samples = [s for path in data for s in common.read_samples(str(path), common.Options(), "", ["train", "test"])[0]]
    texts = [turn.content.replace("<image>\n", "") for sample in samples for turn in sample.turns]
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    FAMILIES[family](folder, [text for text in texts if text], width, layers, vocabulary, **sizes)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="the text to learn a tokenizer from")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--width", type=int, default=64, help="of tower and decoder; a multiple of 32")
    parser.add_argument("--layers", type=int, default=2, help="in tower and decoder")
    args = parser.parse_args()
    if args.out.exists() or args.width < 32 or args.width % 32 or args.layers < 1:
        common.fail("--out must be a new folder, --width a multiple of 32, and --layers at least 1")
    print(write(args.family, args.out, args.data, args.width, args.layers))


if __name__ == "__main__":
    main()

"""The releases' sizes, for checkpoints that stand in for them where there is no network."""

import copy
import random
import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from vltune.tools import random_model

from vltune import files


def stack(width: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    """The sizes of a stack of layers, under transformers' config names."""
    sizes = {"hidden_size": width, "intermediate_size": inner}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads} | more


def decoder(*shape: int, key_heads: int, words: int, tower: Any, **more: Any) -> dict[str, Any]:
    sizes = {"num_key_value_heads": key_heads, "vocab_size": words, "vision_config": tower}
    return stack(*shape) | sizes | more


def qwen2(*shape: int, key_heads: int, is_tied: bool = False) -> tuple[str, dict[str, Any]]:
    tower = {"embed_dim": 1280, "depth": 32, "num_heads": 16}
    sizes = decoder(*shape, key_heads=key_heads, words=151936, tower=tower)
    return "qwen2vl", sizes | {"tie_word_embeddings": is_tied}


def qwen3_tower(width: int, inner: int, depth: int, heads: int, *deep: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "depth": depth, "num_heads": heads}
    return sizes | {"num_position_embeddings": 2304, "deepstack_visual_indexes": list(deep)}


def qwen3(*shape: int, tower: Any, is_tied: bool = True) -> tuple[str, dict[str, Any]]:
    sizes = decoder(*shape, key_heads=8, words=151936, tower=tower, head_dim=128)
    return "qwen3vl", sizes | {"tie_word_embeddings": is_tied}


def qwen3_5(*shape: int, key_heads: int, heads: int, tower: Any) -> tuple[str, dict[str, Any]]:
    sizes = decoder(*shape, key_heads=key_heads, words=248320, tower=tower, head_dim=256)
    sizes |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
    sizes |= {"linear_num_value_heads": heads, "linear_value_head_dim": 128}
    return "qwen3_5", sizes | {"partial_rotary_factor": 0.25}


def in_sat(width: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    """The same sizes, plus the names that VisualGLM's config uses for two of them."""
    return stack(width, inner, layers, heads, inner_hidden_size=inner, num_layers=layers, **more)


LARGE = 1024, 4096, 24, 16  # ViT-L
EVA = in_sat(1408, 6144, 39, 16, image_size=[224, 224], max_sequence_length=257)
GLM = in_sat(4096, 16384, 28, 32, vocab_size=130528, image_length=32, vision_config=EVA)
INTERN_VIT, CLIP = stack(*LARGE, image_size=448), stack(*LARGE, image_size=490)

# Each is a family of random_model.py and its sizes. InternVL2-4B's Phi-3 is replaced by a Qwen2.
RELEASES = {
    "Qwen2-VL-2B": qwen2(1536, 8960, 28, 12, key_heads=2, is_tied=True),
    "Qwen2-VL-7B": qwen2(3584, 18944, 28, 28, key_heads=4),
    "Qwen2.5-VL-32B": qwen2(5120, 27648, 64, 40, key_heads=8),
    "Qwen2-VL-72B": qwen2(8192, 29568, 80, 64, key_heads=8),
    "Qwen3-VL-2B": qwen3(2048, 6144, 28, 16, tower=qwen3_tower(*LARGE, 5, 11, 17)),
    "Qwen3-VL-4B": qwen3(2560, 9728, 36, 32, tower=qwen3_tower(*LARGE, 5, 11, 17)),
    "Qwen3-VL-8B": qwen3(
        4096, 12288, 36, 32, tower=qwen3_tower(1152, 4304, 27, 16, 8, 16, 24), is_tied=False
    ),
    "Qwen3.5-0.8B": qwen3_5(
        1024, 3584, 24, 8, key_heads=2, heads=16, tower=qwen3_tower(768, 3072, 12, 12)
    ),
    "Qwen3.5-4B": qwen3_5(2560, 9216, 32, 16, key_heads=4, heads=32, tower=qwen3_tower(*LARGE)),
    "InternVL2-4B": (
        "internvl",
        decoder(3072, 8192, 32, 32, key_heads=32, words=32020, tower=INTERN_VIT),
    ),
    "VisualGLM-6B": ("visualglm", GLM | {"qformer_config": in_sat(768, 3072, 12, 12)}),
    "XComposer2-7B": (
        "xcomposer",
        decoder(4096, 14336, 32, 32, key_heads=8, words=92544, tower=CLIP),
    ),
}


def write(family: str, sizes: dict[str, Any], folder: Path, data: list[Path], device: str) -> Path:
    """Write random weights, created on `device`. On `meta` they are a sparse file of zeros."""
    sizes = copy.deepcopy(sizes)
    width, layers = sizes.pop("hidden_size"), sizes.pop("num_hidden_layers")
    torch.set_default_dtype(torch.bfloat16 if device == "cuda" else torch.float32)
    try:
        with torch.device(device):
            return random_model.write(family, folder, data, width, layers, 4000, **sizes)
    finally:
        torch.set_default_dtype(torch.float32)


def write_questions(folder: Path, images: int) -> Path:
    """Five short questions about each image of 448 x 448."""
    rng = random.Random(0)
    words = re.findall("[a-z]+", __doc__)  # so editing the module's docstring changes the data
    folder.mkdir(parents=True)
    rows = []
    for index in range(images):
        noise = Image.frombytes("RGB", (28, 28), rng.randbytes(28 * 28 * 3))
        noise.resize((448, 448)).save(folder / f"{index}.jpg")
        for _ in range(5):
            question, answer = (" ".join(rng.sample(words, count)) for count in (7, 4))
            rows.append({"image": f"{index}.jpg", "question": question, "answer": answer})
    files.write_json(folder / "rows.jsonl", *rows)
    return folder / "rows.jsonl"

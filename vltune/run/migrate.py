"""Upgrades run folders of earlier formats as they are read. It is imported only when needed.

1   vltune 0.1
2   vltune 0.2: runs record their objective and a digest of their images
3   the optimizer state is stored by name, and validation is split by a hash of the image file
4   vltune 0.4: a run records which options the user gave, and validation is split by pixels
5   resized and recompressed copies are one image; a run records its held-out images and its base
"""

import hashlib
import os
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from vltune.data import splits
from vltune.data.images import open_image
from vltune.data.samples import Sample, Skip
from vltune.errors import BadRow, fail
from vltune.files import (
    fingerprint,
    of_each_file,
    read_mapping,
    read_optional,
    stream_log,
    update_json,
)
from vltune.model import vocabulary
from vltune.model.pretrained import model_folder
from vltune.model.tuning import TrainableState

# ------------------------------------------------------------------------------------------ options


def upgrade_config(saved: dict[str, Any], out: str, family: str) -> dict[str, Any]:
    """Upgrade a config.json or predict.json. `out` is the name of the script's default --out."""
    version = saved.get("format_version", 0)
    if version < 3:
        saved = to_format_3(saved, version, out, family)
    return to_format_4(saved) if version < 4 else saved


def to_format_3(saved: dict[str, Any], version: int, out: str, family: str) -> dict[str, Any]:
    saved = {"objective": "supervised", "began_in_format": max(version, 1)} | saved
    if saved.get("family") == out:  # in 0.1, an edited script was named by its default --out
        saved["family"] = family

    # These features were off unless requested, so today's defaults must not turn them on.
    saved |= {"labels": [], "lora_vision": False, "compile": saved.get("compile") or None}
    return saved | earlier_ways(saved)


def to_format_4(saved: dict[str, Any]) -> dict[str, Any]:
    """Mark every option as given, except the prompt of a dataset with many different questions."""
    given = saved.keys() - ({"prompt", "prompt_needed"} if saved.get("prompt_needed") else set())
    saved = saved | {"given": sorted(given)}

    # These formats let training validate on shuffled images. Resume with the correct ones.
    if saved.get("shuffle_images"):
        saved["shuffle_images"] = False
        saved.pop("val_digest", None)
    return saved


def upgrade_export(config: dict[str, Any], family: str) -> dict[str, Any]:
    """Return the options in an export's config.json, upgraded to the current format."""
    options = config.get("vltune_options", {})
    if options and "vltune_format" not in config:
        return options | earlier_ways(options | {"family": family})
    return options


def earlier_ways(options: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that used to be hard-coded, and are now options with another default."""
    if options.get("family") == "qwen2vl":
        return {"box_style": "tokens"}
    if options.get("family") == "blip2" and not options.get("max_length"):
        return {"caption_length": 32}
    return {}


def is_joined_export(config: dict[str, Any]) -> bool:
    """Detect an InternVL model that 0.1 assembled from parts. Its config names no model class."""
    return "llm_config" not in config and "vltune" in config and "architectures" not in config


def had_sentence_pieces(folder: Path, template: str) -> bool:
    """Infer whether an InternVL export of 0.1 used sentencepiece, which it did not record."""
    has_files = (folder / "tokenizer.model").exists() and bool(vocabulary.added_to_pieces(folder))
    return has_files and template not in ("chatml", "plain")


# --------------------------------------------------------------------------------------------- rows


def identities_by_bytes(samples: list[Sample]) -> splits.Identities:
    paths = (path for sample in samples for path in sample.media)
    return of_each_file(partial(splits.identity, reads_large_images=False), paths)


def pixel_digest(path: str) -> str:
    with suppress(BadRow):
        image = open_image(path)
        return splits.digest_of((image.size, hashlib.sha1(image.tobytes()).digest()))
    return path


def possible_twins(paths: Collection[str]) -> list[str]:
    """Return possible duplicates: all of a small dataset, else names with several extensions."""
    if len(paths) <= 5000:
        size = sum(os.path.getsize(path) for path in paths if os.path.exists(path))
        if size <= 2**28:
            return list(paths)

    names = {path: os.path.splitext(os.path.basename(path)) for path in paths}
    formats = Counter(stem for stem, _ in set(names.values()))
    return [path for path, (stem, _) in names.items() if formats[stem] > 1]


def identities_by_pixels(samples: list[Sample]) -> splits.Identities:
    """Identify images as format 4 did: files with equal pixels share their smallest file hash."""
    hashes = of_each_file(splits.identity, (path for sample in samples for path in sample.media))
    images = dict.fromkeys(path for sample in samples for path in sample.images)
    pixels = of_each_file(pixel_digest, possible_twins(images))

    smallest: dict[str, str] = {}
    for path in sorted(pixels, key=hashes.__getitem__):
        smallest.setdefault(pixels[path], hashes[path])
    duplicates = {hashes[path]: smallest[digest] for path, digest in pixels.items()}
    return {path: duplicates.get(name, name) for path, name in hashes.items()}


def identities(samples: list[Sample], began_in_format: int) -> splits.Identities:
    return (identities_by_pixels if began_in_format == 4 else identities_by_bytes)(samples)


def held_out_by(run: Path) -> set[str]:
    """Return the images that a run held out. Before format 5, only its predictions list them."""
    if not read_optional(run / "metrics.json").get("on", "").startswith("held-out"):
        return set()
    paths = (path for line in stream_log(run / "predictions.jsonl") for path in line["images"])
    return set(of_each_file(splits.identity, paths).values())


def record_decoding(run: Path, names: Iterable[str]) -> None:
    """Copy the decoding options from a format 4 run's config into its baseline's metrics.json."""
    file, config = run / "before/metrics.json", read_optional(run / "config.json")
    if file.exists() and config.get("format_version") == 4:
        update_json(file, decoding={name: config[name] for name in names})


def held_by_bytes(everything: set[str], fraction: float, trained_on: Collection[str]) -> set[str]:
    """Return the held-out images of format 3's split, which a resumed run must keep."""
    candidates = sorted(everything.difference(trained_on) or everything)
    held = [subject for subject in candidates if int(subject, 16) < fraction * 16**16]
    if len(held) == len(everything):
        held.pop()
    return set(held or candidates[:1])


def hold_out_by_name(
    samples: list[Sample], fraction: float, seed: int
) -> tuple[list[Sample], list[Sample], list[Skip]]:
    """Split by file path as formats 1 and 2 did, since a resumed run must keep its split."""
    real_path = cache(os.path.realpath)

    def about(sample: Sample) -> tuple[object, ...]:
        return tuple(map(real_path, sample.media)) if sample.media else (sample.turns,)

    everything = list(dict.fromkeys(name for sample in samples for name in about(sample)))
    count = max(1, round(fraction * len(everything)))
    return splits.hold_out(samples, about, set(random.Random(seed).sample(everything, count)))


# ------------------------------------------------------------------------------- weights and scores


def has_another_base(opts: Any, saved: dict[str, Any]) -> bool:
    """Before format 5, a run has only a digest of its base's files, and only of local ones."""
    names = [getattr(opts, part, None) for part in ("vision_model", "text_model")]
    had_parts = saved.get("vision_model") or saved.get("text_model")
    if any(names) or had_parts or not os.path.isabs(saved.get("model") or ""):
        return False

    folder = model_folder(opts.model, opts.revision, weights=opts.mode != "check")
    files = [file for file in sorted(folder.iterdir()) if file.suffix in (".safetensors", ".bin")]
    digest = hashlib.sha1(repr(list(map(fingerprint, files))).encode()).hexdigest()[:12]
    return bool(files) and saved.get("model_digest", digest) != digest


def name_the_moments(parts: list[dict[str, Any]], run: Path, trainable: TrainableState) -> None:
    """Key the optimizer state by parameter name. Formats 1 and 2 stored it by index.

    They saved the weights in model order, and grouped them by model part and by `ndim > 1`.
    """
    saved = {name: weight for part in parts for name, weight in part["weights"].items()}
    order = list(saved)
    if len(parts) > 1:  # each rank may have saved other weights
        order = list(read_mapping(run / "weights/tensors.json"))

    groups = defaultdict(list)
    for name in order:
        if name not in trainable.weights or trainable.weights[name].requires_grad:
            groups[trainable.part_of(name).split()[0], saved[name].ndim > 1].append(name)
    names = [name for group in groups.values() for name in group]

    for part in parts:
        if max(part["optimizer"], default=0) >= len(names):
            fail(f"the checkpoint of {run} has different trainable weights; load it with --init")
        part["optimizer"] = {names[index]: state for index, state in part["optimizer"].items()}

        # Those formats also counted vision encoder weights that get no gradient as trainable.
        for name in part["weights"].keys() - trainable.weights.keys():
            if trainable.part_of(name) == "vision":
                del part["weights"][name]


def upgrade_metrics(metrics: dict[str, Any], log: list[dict[str, Any]]) -> dict[str, Any]:
    """Add the rows' name and the step to old metrics, which --mode eval may have overwritten."""
    for line in reversed(log):
        if "val_loss" in line and line["val_loss"] == metrics.get("loss"):
            return {"on": "validation rows", "step": line["step"]} | metrics
    return metrics | {"on": "rows that were not recorded", "step": metrics.get("step")}

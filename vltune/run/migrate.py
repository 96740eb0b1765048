"""Folders of earlier formats are upgraded here as they are read. All other code knows one format.

1   vltune 0.1
2   vltune 0.2: runs record their objective and a digest of their images
3   the optimiser's state is stored by name, and validation is split by an image's bytes
4   vltune 0.4: a run records which options the user gave, and validation is split by pixels
"""

import os
import random
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

from vltune.data import splits
from vltune.data.samples import Objects, Sample, Skip
from vltune.errors import fail
from vltune.files import of_each_file, read_mapping
from vltune.model import vocabulary
from vltune.model.tuning import TrainableState

FORMAT_VERSION = 4  # of the run folder
READ_OTHERWISE = (
    "An earlier vltune began this run. If its data is unchanged, a fault that has since been "
    "mended makes the rows read differently"
)

# ------------------------------------------------------------------------------------------ options


def upgrade_config(saved: dict[str, Any], run: Path, out: str, family: str) -> dict[str, Any]:
    """A config.json or predict.json, for the script of this family and default --out."""
    version = saved.get("format_version", 0)
    if version > FORMAT_VERSION:
        fail(f"{run} was written by a newer vltune; update this one")
    if version < 3:
        saved = to_format_3(saved, version, out, family)
    return to_format_4(saved) if version < 4 else saved


def to_format_3(saved: dict[str, Any], version: int, out: str, family: str) -> dict[str, Any]:
    saved = {"objective": "supervised", "began_in_format": max(version, 1)} | saved
    if saved.get("family") == out:  # an edited copy of 0.1 went by its default --out
        saved["family"] = family

    # What a run did not ask for, it did not get. Today there would be a default.
    saved |= {"labels": [], "lora_vision": False, "compile": saved.get("compile") or None}
    return saved | earlier_ways(saved)


def to_format_4(saved: dict[str, Any]) -> dict[str, Any]:
    """Every option counts as given, but for the prompt of rows that ask many questions."""
    given = saved.keys() - ({"prompt", "prompt_needed"} if saved.get("prompt_needed") else set())
    saved = saved | {"given": sorted(given)}

    # Training could validate on shuffled images. It goes on with the right ones.
    if saved.get("shuffle_images"):
        saved["shuffle_images"] = False
        saved.pop("val_digest", None)
    return saved


def upgrade_export(config: dict[str, Any], family: str) -> dict[str, Any]:
    """The options in an export's config.json."""
    options = config.get("vltune_options", {})
    if config.get("vltune_format", 0) > FORMAT_VERSION:
        fail("--model was exported by a newer vltune; update this one")
    if options and "vltune_format" not in config:
        return options | earlier_ways(options | {"family": family})
    return options


def had_own_prompt(saved: dict[str, Any]) -> bool:
    """Whether a run's prompt is known to be the user's. Before format 4 it may be its rows'."""
    return saved.get("format_version", 0) >= 4 and "prompt" in saved["given"]


def earlier_ways(options: dict[str, Any]) -> dict[str, Any]:
    """How such a model's rows were written, where that is now an option with another default."""
    if options.get("family") == "qwen2vl":
        return {"box_style": "tokens"}
    if options.get("family") == "blip2" and not options.get("max_length"):
        return {"caption_length": 32}
    return {}


def is_joined_export(config: dict[str, Any]) -> bool:
    """0.1 called its joined InternVL models "internvl", and named no class for them."""
    return "llm_config" not in config and "vltune" in config and "architectures" not in config


def had_sentence_pieces(folder: Path, template: str) -> bool:
    """An InternVL export of 0.1 does not say whether sentencepiece itself tokenises."""
    has_files = (folder / "tokenizer.model").exists() and bool(vocabulary.added_to_pieces(folder))
    return has_files and template not in ("chatml", "plain")


# --------------------------------------------------------------------------------------------- rows


def splits_by_name(began_in_format: int) -> bool:
    return began_in_format in (1, 2)


def is_before_format_4(began_in_format: int) -> bool:
    """Such a run keeps to its end the ways in which it read and split its rows."""
    return began_in_format in (1, 2, 3)


def identities_by_bytes(samples: list[Sample]) -> splits.Identities:
    paths = (path for sample in samples for path in sample.media)
    return of_each_file(partial(splits.identity, reads_large_images=False), paths)


def held_by_bytes(everything: set[str], fraction: float, trained_on: Collection[str]) -> set[str]:
    """The split of format 3, which a run keeps to its end."""
    candidates = sorted(everything.difference(trained_on) or everything)
    held = [subject for subject in candidates if int(subject, 16) < fraction * 16**16]
    if len(held) == len(everything):
        held.pop()
    return set(held or candidates[:1])


def hold_out_by_name(
    samples: list[Sample], fraction: float, seed: int
) -> tuple[list[Sample], list[Sample], list[Skip]]:
    """The split of formats 1 and 2, which a run keeps to its end."""
    real_path = cache(os.path.realpath)

    def about(sample: Sample) -> tuple[object, ...]:
        return tuple(map(real_path, sample.media)) if sample.media else (sample.turns,)

    everything = list(dict.fromkeys(name for sample in samples for name in about(sample)))
    count = max(1, round(fraction * len(everything)))
    return splits.hold_out(samples, about, set(random.Random(seed).sample(everything, count)))


def objects_as_digested(objects: Objects | None) -> str:
    """The text that format 2 took the digest of. It differs for a turned image, as its boxes do."""
    if objects is None:
        return "None"
    frames = [
        f"Frame(width={width}, height={height}, orientation=1)" for width, height in objects.sizes
    ]
    listed = ", ".join(frames) + "," * (len(frames) == 1)
    return (
        f"Objects(names={objects.names!r}, boxes={objects.boxes}, images={objects.images}, "
        f"frames=({listed}), in_last_answer={objects.in_last_answer})"
    )


# ------------------------------------------------------------------------------- weights and scores


def name_the_moments(parts: list[dict[str, Any]], run: Path, trainable: TrainableState) -> None:
    """Formats 1 and 2 stored the optimiser's state by number, in an order that only they knew.

    They saved the weights in their model's order, and grouped them by part and by being a matrix.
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
            fail(f"the checkpoint of {run} is of other weights than train now; give it as --init")
        part["optimizer"] = {names[number]: own for number, own in part["optimizer"].items()}

        # They also counted a tower's weights that no loss depends on as trainable.
        for name in part["weights"].keys() - trainable.weights.keys():
            if trainable.part_of(name) == "vision":
                del part["weights"][name]


def remove_other_layout(folder: Path, names: Iterable[str]) -> None:
    """Format 1 may have written the same run's weights under other file names."""
    for name in names:
        (folder / name).unlink(missing_ok=True)


def upgrade_metrics(metrics: dict[str, Any], log: list[dict[str, Any]]) -> dict[str, Any]:
    """Earlier scores do not name their rows, and --mode eval may have replaced a run's own."""
    if not metrics or "on" in metrics:
        return metrics
    for line in reversed(log):
        if "val_loss" in line and line["val_loss"] == metrics.get("loss"):
            return {"on": "validation rows", "step": line["step"]} | metrics
    return metrics | {"on": "rows that were not recorded", "step": metrics.get("step")}

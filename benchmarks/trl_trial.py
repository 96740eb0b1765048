"""TRL on the rows of a trial, with the settings that its guide gives for LoRA on a vision model.

peer/bin/python -m benchmarks.trl_trial runs/trials/captions-train-525.jsonl --out runs/trl

It saves the merged model, for `train_smolvlm.py --mode eval --model runs/trl` to score.
"""

import argparse
import hashlib
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import trl

import train_smolvlm
from benchmarks import trl_recipes
from benchmarks.jobs import DTYPE, HAS_GPU, ONE_TILE, PROJECTIONS
from vltune import files

QUESTION = "Describe this image."


class RememberingTower:
    """A feature cache for TRL, which would otherwise take three times as long for the trial.

    It runs the frozen vision encoder once per image, and counts the calls. No gradient changes.
    """

    def __init__(self, encode: Any) -> None:
        self.encode = encode
        self.features: dict[bytes, torch.Tensor] = {}
        self.seconds = 0.0
        self.passes = 0

    def one(self, pixels: torch.Tensor) -> torch.Tensor:
        self.passes += 1
        key = hashlib.sha1(pixels.float().cpu().numpy().tobytes()).digest()
        if key not in self.features:
            began = time.process_time()
            with torch.no_grad():
                (self.features[key],) = self.encode(pixels[None]).pooler_output
            self.seconds += time.process_time() - began
        return self.features[key]

    def __call__(self, pixel_values: torch.Tensor, *_: Any, **__: Any) -> Any:
        features: Any = [self.one(pixels) for pixels in pixel_values]
        return transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=features)


def as_chat(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "images": [row["image"]],
        "prompt": [{"role": "user", "content": QUESTION}],
        "completion": [{"role": "assistant", "content": row["caption"]}],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("captions", type=Path, help="as benchmarks.trials wrote them")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    began = time.process_time()

    name = train_smolvlm.Options.model
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": ONE_TILE})
    tower = model.model.get_image_features = RememberingTower(model.model.get_image_features)

    # The batch of 8 and the 3 epochs are TRL's defaults. Checkpointing would only slow it.
    config = trl.SFTConfig(
        str(args.out),
        learning_rate=1e-4,
        max_length=None,
        gradient_checkpointing=False,
        bf16=DTYPE == "bf16",
        use_cpu=not HAS_GPU,
        save_strategy="no",
    )
    targets = rf".*text_model.*\.({PROJECTIONS})"
    lora = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules=targets)
    data = trl_recipes.as_dataset([as_chat(row) for row in files.read_log(args.captions)])
    kwargs = {"train_dataset": data, "processing_class": processor, "peft_config": lora}
    trainer = trl.SFTTrainer(model, config, **kwargs)
    trainer.train()

    trainer.model.merge_and_unload().save_pretrained(args.out)
    processor.save_pretrained(args.out)

    minutes = (time.process_time() - began - tower.seconds) / 60
    seconds = tower.seconds / len(tower.features)
    print(f"{minutes:.1f} CPU minutes, and {tower.passes:,} encoder passes at {seconds:.2f} s")


if __name__ == "__main__":
    main()

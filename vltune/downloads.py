"""Downloads models and datasets from the Hugging Face Hub."""

from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
from huggingface_hub import errors

from vltune.errors import fail


class LateBar(huggingface_hub.utils.tqdm):
    """The Hub's progress bar, shown only if a download takes more than two seconds."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})


@cache
def snapshot(
    name: str, revision: str | None, patterns: tuple[str, ...] | None, kind: str = "dataset"
) -> Path:
    """Download the files that match the patterns, and return their folder. The result is cached."""
    try:
        folder = huggingface_hub.snapshot_download(
            name,
            repo_type=kind,
            revision=revision,
            allow_patterns=list(patterns) if patterns else None,
            ignore_patterns="*/*" if kind == "model" else None,  # onnx/ etc. duplicate the weights
            tqdm_class=LateBar,
        )
    except errors.GatedRepoError:
        fix = "accept its terms on the hub, and log in: hf auth login, or HF_TOKEN"
        fail(f"{name} is gated; {fix}")
    except errors.RevisionNotFoundError:
        fail(f"{name} has no revision {revision}")
    except errors.IncompleteSnapshotError as error:
        if kind == "model":  # perhaps only a README is missing; loading checks the rest
            return Path(error.snapshot_path)
        missing = str(error).partition("is incomplete: ")[2].partition("). ")[0]
        fail(f"the download of {name} is incomplete: {missing}); finish it with the network on")
    except Exception as error:  # the Hub client raises many exception types
        fail(
            f"{name} is not a folder and could not be downloaded ({type(error).__name__}); check "
            "the name and the network, log in if it is private, or download it and give its folder"
        )
    return Path(folder)

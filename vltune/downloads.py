"""Models and data sets from the Hugging Face hub."""

from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
from huggingface_hub import errors

from vltune.errors import fail


class LateBar(huggingface_hub.utils.tqdm):
    """The hub's bar, which shows only if there is something to wait for."""

    def __init__(self, *args: Any, **how: Any) -> None:
        super().__init__(*args, **how | {"delay": 2})


@cache
def snapshot(
    name: str, revision: str | None, patterns: tuple[str, ...] | None, kind: str = "dataset"
) -> Path:
    """The folder of those files that match the patterns. The hub is asked once."""
    try:
        folder = huggingface_hub.snapshot_download(
            name,
            repo_type=kind,
            revision=revision,
            allow_patterns=list(patterns) if patterns else None,
            ignore_patterns="*/*" if kind == "model" else None,  # such as onnx/, its weights again
            tqdm_class=LateBar,
        )
    except errors.GatedRepoError:
        cure = "accept its terms on the hub, and log in: hf auth login, or HF_TOKEN"
        fail(f"{name} is gated; {cure}")
    except errors.RevisionNotFoundError:
        fail(f"{name} has no revision {revision}")
    except errors.IncompleteSnapshotError as error:
        if kind == "model":  # it may lack only a README. What it needs is checked as it loads
            return Path(error.snapshot_path)
        missing = str(error).partition("is incomplete: ")[2].partition("). ")[0]
        fail(f"the download of {name} is incomplete: {missing}); finish it with the network on")
    except Exception as error:  # the hub's client has many
        fail(
            f"{name} is no folder, and could not be downloaded ({type(error).__name__}); check the "
            "name and the network, log in if it is private, or download it and give its folder"
        )
    return Path(folder)

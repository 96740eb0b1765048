"""Downloads models and datasets from the Hugging Face Hub."""

import time
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
from huggingface_hub import errors

from vltune.errors import DISK_FULL, fail

BUSY = (429, 500, 502, 503, 504)
RETRY_AFTER = (2, 5, 15)  # seconds


class LateBar(huggingface_hub.utils.tqdm):
    """The Hub's progress bar, shown only if a download takes more than two seconds."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})


def status_of(error: BaseException) -> int:
    """The HTTP status behind one of the client's errors, or 0."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", 0)


def download(name: str, **arguments: Any) -> str:
    """The client retries each file, but not its first request, which a busy Hub may turn down."""
    for seconds in RETRY_AFTER:
        try:
            return huggingface_hub.snapshot_download(name, **arguments)
        except (errors.OfflineModeIsEnabled, huggingface_hub.utils.httpx.TransportError):
            # Given a commit, version 1 of the client does not turn to the cache by itself.
            return huggingface_hub.snapshot_download(name, local_files_only=True, **arguments)
        except OSError as error:
            if status_of(error) not in BUSY:
                raise
        time.sleep(seconds)
    return huggingface_hub.snapshot_download(name, **arguments)


@cache
def snapshot(
    name: str, revision: str | None, patterns: tuple[str, ...] | None, kind: str = "dataset"
) -> Path:
    """Download the files that match the patterns, and return their folder. The result is cached."""
    try:
        folder = download(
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
        if getattr(error, "errno", None) in DISK_FULL:
            fail(f"the disk is too full to download {name}; free some space, or move HF_HOME")
        if status_of(error) in BUSY:
            fail(f"the Hub is too busy to serve {name} (HTTP {status_of(error)}); try again later")
        fail(
            f"{name} is not a folder and could not be downloaded ({type(error).__name__}); check "
            "the name and the network, log in if it is private, or download it and give its folder"
        )
    return Path(folder)

"""The token tree: many rows packed into one sequence, in which a shared prefix is computed once.

Rows about one image start with the same tokens: the system prompt, the image, perhaps a few words.
In a causal model those tokens have the same outputs in every row. So the rows are merged into a
tree, and the tree is laid out depth first. Each token keeps the position id it has in its row,
and attends only to its ancestors. docs/hacking.md has a diagram.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltune.data.samples import Sample, Skip
from vltune.errors import BadRow
from vltune.options import Options
from vltune.transfers import upload

LOSS_CHUNK = 1024  # the number of supervised tokens whose logits are computed at a time
IGNORE = -100  # the label of a token that is not supervised
SLOT = -1  # the id of a token that an image's features will replace

# If all rows share their first few tokens, every block of queries reads the first block of keys.
# In attention's backward pass, one CUDA thread block then works through all of them alone.
SHORTEST_PREFIX_ON_A_GPU = 32

Method = TypeVar("Method", bound=Callable[..., Any])


class Picture(NamedTuple):
    """One input image: its cached features if there are any, and otherwise its pixels."""

    key: str  # equal for equal pixels
    tokens: int
    pixels: Tensor | None
    features: Tensor | None
    grid: tuple[int, int] = (1, 1)  # its rows and columns, of tiles or of tokens

    @property
    def source(self) -> str:
        """Equal for pictures of the same image file, however they are cached or augmented."""
        return self.key.partition("+")[0]


@dataclass
class Row:
    """A tokenized sample. Ids and labels are appended together, so they stay aligned."""

    sample: Sample
    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    positions: np.ndarray | None = None  # (axes, tokens); by default 0, 1, 2, ...
    prompt_length: int = 0  # the tokens before the last answer
    kind: object = None  # it is packed only with rows of the same kind
    opening: list[int] = field(default_factory=list)  # appended to the prompt only in generation
    prefix_lm_length: int = 0  # this many leading tokens attend to each other bidirectionally
    least_shared: int = 0  # common text after the images is shared only if it is this long

    def add(self, ids: list[int], supervised: bool = False) -> None:
        self.ids += ids
        self.labels += ids if supervised else [IGNORE] * len(ids)

    def add_picture(self, picture: Picture) -> None:
        self.pictures.append(picture)
        self.add([SLOT] * picture.tokens)

    def require_slots(self) -> None:
        """Check the number of image slots. A mismatch is a script's bug, so it is no BadRow."""
        slots, tokens = self.ids.count(SLOT), sum(picture.tokens for picture in self.pictures)
        if slots != tokens:
            raise RuntimeError(
                f"{self.sample.place} has {slots} image slots, but its images have {tokens} "
                "tokens; Prompter.row must add as many slots as Prompter.grid says"
            )

    def checked(self, max_length: float) -> "Row":
        self.require_slots()
        if len(self.ids) > max_length:
            raise BadRow(
                f"too long: {len(self.ids)} tokens; "
                f"raise --max-length ({max_length}) or shrink the images"
            )
        if all(label == IGNORE for label in self.labels[1:]):
            raise BadRow("no supervised token")
        return self

    def last_answer_only(self) -> "Row":
        """A copy in which only the last answer is supervised."""
        length = self.prompt_length
        return replace(self, labels=[IGNORE] * length + self.labels[length:])

    def prompt(self) -> "Row":
        """The prompt for generation: the row without its last answer."""
        length = self.prompt_length
        row = replace(self, ids=self.ids[:length], labels=[IGNORE] * length, opening=[])
        return row.continued(self.opening) if self.opening else row

    def continued(self, ids: list[int], supervised: bool = False) -> "Row":
        """A copy with `ids` appended, whose position ids continue from the last token's."""
        row = replace(self, ids=list(self.ids), labels=list(self.labels))
        row.add(ids, supervised)
        if self.positions is not None:
            known = self.positions[:, : len(self.ids)]
            stride = known[:, -1:] - known[:, -2:-1]  # 0 on a position axis that does not advance
            row.positions = np.hstack([known, known[:, -1:] + stride * (1 + np.arange(len(ids)))])
        return row


class Pack(NamedTuple):
    """Rows merged into one sequence: a tree of tokens, laid out depth first."""

    ids: Tensor  # (tokens,); -1 - k stands for the k-th of the pictures' feature vectors
    positions: Tensor  # (axes, tokens), as each row would have had them alone
    logit_positions: Tensor  # (supervised,): the tokens that predict ...
    targets: Tensor  # (supervised,): ... these ids, row after row
    counts: list[int]  # supervised tokens in each row
    pictures: list[Picture]
    samples: list[Sample]
    kind: object  # that of its rows

    # The tree's structure stays on the host, so reading it does not synchronize with the device.
    starts: np.ndarray  # (tokens,): key j is visible to the queries from starts[j], usually j, ...
    ends: np.ndarray  # (tokens,): ... to ends[j] - 1
    last: np.ndarray  # (rows,): the index of each row's last token

    def to(self, device: torch.device | str) -> "Pack":
        parts = [upload(p, device) if isinstance(p, Tensor) else p for p in self]
        return Pack._make(parts)

    def path(self, place: int) -> np.ndarray:
        """The indices of the tokens that the token at index `place` attends to."""
        return np.flatnonzero((self.starts <= place) & (place < self.ends))

    def fill(self, embeddings: Tensor, features: Tensor) -> Tensor:
        """Put the image features in their slots. Boolean indexing would force a GPU sync."""
        slots = sum(picture.tokens for picture in self.pictures)
        if len(features) != slots:
            raise RuntimeError(
                f"the pack with {self.samples[0].place} has {slots} image slots, but the model "
                f"gives {len(features)} image tokens; Prompter.grid must agree with the model"
            )

        feature_indices = (-1 - self.ids).clamp(min=0)
        filled = F.embedding(feature_indices, features.to(embeddings.dtype))
        return torch.where(self.ids[:, None] < 0, filled, embeddings)


def number_slots(rows: Sequence[Row]) -> tuple[list[list[int]], list[Picture]]:
    """Each row's ids, with slots numbered -1, -2, ... so that equal ids mean equal embeddings.

    Also returns the distinct pictures, in the order of those numbers.
    """
    pictures = {picture.key: picture for row in rows for picture in row.pictures}
    numbers, first = {}, -1
    for key, picture in pictures.items():
        numbers[key] = range(first, first - picture.tokens, -1)
        first -= picture.tokens

    tokens = []
    for row in rows:
        row.require_slots()
        slots = (number for picture in row.pictures for number in numbers[picture.key])
        tokens.append([next(slots) if token == SLOT else token for token in row.ids])
    return tokens, list(pictures.values())


def shared_length(
    rows: Sequence[Row], tokens: list[list[int]], a: int, b: int, shortest: int
) -> int:
    """The length of the prefix that rows a and b share, or 0 if it is under `shortest` tokens."""
    length = 0
    after_image = 0
    for token_a, token_b in zip(tokens[a], tokens[b], strict=False):
        if token_a != token_b:
            break
        length += 1
        if token_a < 0:
            after_image = length

    bidirectional = max(rows[a].prefix_lm_length, rows[b].prefix_lm_length)
    if length < bidirectional:  # those tokens depend on what comes after
        return 0
    if length - after_image < rows[b].least_shared:
        length = after_image
    return length if length >= shortest else 0


def merge_rows(rows: Sequence[Row], share_prefix: bool = True, shortest_prefix: int = 1) -> Pack:
    """Lay rows out as one tree, depth first, so that a shared prefix is computed once.

    rows  A B C      path  0 1 2      pack       A B C D E
          A B D            0 1 3      positions  0 1 2 2 1
          A E              0 4        ends       5 4 3 4 5
    """
    tokens, pictures = number_slots(rows)
    ids: list[int] = []
    positions = []
    ends = np.zeros(sum(map(len, tokens)), dtype=np.int64)
    starts = np.arange(len(ends))
    paths = {}  # for each row, the indices of its tokens in the pack

    # In sorted order, each row branches off the one before it.
    previous = None
    path = np.arange(0)
    for r in sorted(range(len(rows)), key=lambda r: tokens[r]):
        length = len(tokens[r])
        shared = 0
        if share_prefix and previous is not None:
            shared = shared_length(rows, tokens, previous, r, shortest_prefix)

        # Keep the shared part of the path, and append the rest of the row to the pack.
        branch = len(ids) + np.arange(length - shared)
        path = np.concatenate([path[:shared], branch])
        ids += tokens[r][shared:]
        row_positions = rows[r].positions
        if row_positions is None:
            row_positions = np.arange(length)[None]
        positions.append(row_positions[:, shared:length])

        # The new tokens descend from every token on the path, so extend those tokens' visibility.
        ends[path] = len(ids)
        starts[path[: rows[r].prefix_lm_length]] = path[0]
        paths[r] = path
        previous = r

    # Each supervised token is predicted by the one before it in its own row.
    logit_positions, targets = [], []
    for r, row in enumerate(rows):
        labels = np.array(row.labels[1:], dtype=np.int64)
        supervised = labels != IGNORE
        logit_positions.append(paths[r][:-1][supervised])
        targets.append(labels[supervised])

    return Pack(
        ids=torch.tensor(ids),
        positions=torch.tensor(np.concatenate(positions, axis=1)),
        logit_positions=torch.tensor(np.concatenate(logit_positions)),
        targets=torch.tensor(np.concatenate(targets)),
        counts=[len(row_targets) for row_targets in targets],
        pictures=pictures,
        samples=[row.sample for row in rows],
        kind=rows[0].kind,
        starts=starts[: len(ids)],
        ends=ends[: len(ids)],
        last=np.array([paths[r][-1] for r in range(len(rows))]),
    )


def token_budget(rows: Sequence[Row], opts: Options) -> int:
    """How many tokens go into a forward pass."""
    if opts.pack_tokens:
        return opts.pack_tokens
    if opts.device != "cpu":
        return 4096
    # Every forward pass has a fixed overhead, so a typical step of short rows should fit in one
    # pack. On a CPU, larger packs gain little speed and need more memory.
    return max([640, *(len(row.ids) + 256 for row in rows)])


def room_wanted(rows: Sequence[Row], added: list[int]) -> list[int]:
    """The free tokens that each row needs in a pack.

    An image's first row also counts the others, as a split over two packs computes the image twice.
    """
    wanted = list(added)
    first = 0
    for i, row in enumerate(rows[1:], start=1):
        if row.pictures and [p.key for p in row.pictures] == [p.key for p in rows[first].pictures]:
            wanted[first] += added[i]
        else:
            first = i
    return wanted


def pack_rows(
    rows: Sequence[Row], opts: Options, max_rows: int, factor: int = 1, together: int = 1
) -> list[Pack]:
    """Fill packs with consecutive rows, up to `factor` times the budget. A longer row runs alone.

    Each group of `together` rows stays in one pack, as the two rows of a preference pair must.
    """
    shortest_prefix = SHORTEST_PREFIX_ON_A_GPU if opts.device.startswith("cuda") else 1
    tokens, _ = number_slots(rows)
    added = [len(ids) for ids in tokens]  # the tokens that each row adds after the previous row
    wanted = added
    if opts.share_prefix:
        for i in range(1, len(rows)):
            added[i] -= shared_length(rows, tokens, i - 1, i, shortest_prefix)
        wanted = room_wanted(rows, added)

    budget = factor * token_budget(rows, opts)
    groups: list[list[Row]] = []
    size = 0
    for i in range(0, len(rows), together):
        extra = sum(added[i : i + together])
        fits = groups and size + max(extra, wanted[i]) <= budget and len(groups[-1]) < max_rows
        size += extra
        if not fits or rows[i].kind != rows[i - 1].kind:
            groups.append([])
            size = len(tokens[i]) + sum(added[i + 1 : i + together])
        groups[-1] += rows[i : i + together]
    return [merge_rows(group, opts.share_prefix, shortest_prefix) for group in groups]


class Batch(NamedTuple):
    """One rank's part of a step, or of an evaluation."""

    packs: list[Any]
    prompts: list[Any]  # the packs of prompts for generation; empty in training
    rows: list[Row]
    skipped: list[Skip]
    asked_as: dict[int, int]  # from a sample's index to that of the prompt which answers it


remembered: ContextVar[dict[object, Any] | None] = ContextVar("remembered", default=None)


def once_per_batch(method: Method) -> Method:
    """Within one `encode_rows`, equal calls share one result, so an image is decoded once."""

    @wraps(method)
    def remembering(*args: Any, **kwargs: Any) -> Any:
        cache = remembered.get()
        if cache is None:
            return method(*args, **kwargs)
        key = method, args, tuple(kwargs.items())
        if key not in cache:
            cache[key] = method(*args, **kwargs)
        return cache[key]

    return remembering  # type: ignore[return-value]


def encode_rows(
    samples: Iterable[Sample], encode: Callable[[Sample], Row]
) -> tuple[list[Row], list[Skip]]:
    rows, skipped = [], []
    reset_token = remembered.set({})
    try:
        for sample in samples:
            try:
                rows.append(encode(sample))
            except BadRow as error:
                skipped.append(Skip(sample.file, sample.row, str(error)))
    finally:
        remembered.reset(reset_token)
    return rows, skipped

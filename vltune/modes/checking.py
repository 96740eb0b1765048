"""--mode check: try every row, plan the run, and show some rows as the model will see them."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from PIL import Image, ImageOps

from vltune.data.images import open_header
from vltune.data.samples import Sample, Skip, group_by_image
from vltune.data.skips import Skips, by_cause
from vltune.errors import fail
from vltune.files import atomic, json_line
from vltune.model import memory
from vltune.modes import pages
from vltune.options import Options
from vltune.progress import Bar
from vltune.ranks import print0
from vltune.run.validation import Data
from vltune.tree import packing
from vltune.tree.packing import IGNORE, Picture, Row

Encode = Callable[[Sample], Row]
Decode = Callable[..., str]
ROWS_SHOWN = 12
STYLE = """
section { display: flex; gap: 1.5em; border-top: 1px solid #d0d7de; padding: 1em 0 }
section > div { flex: 1; min-width: 0 }
img { max-width: 100% }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0 }
mark { background: #d3f9d8 }
"""

# --------------------------------------------------------------------------------- trying every row


@dataclass
class Tried:
    """Statistics of the rows that were encoded. Their pixels are not kept."""

    usable: list[Sample] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    supervised: int = 0
    stretched: int = 0  # images with more than 8 bits per channel
    pictures: dict[str, tuple[str, int]] = field(default_factory=dict)  # size and tokens, by key


def size_of(picture: Picture) -> str:
    if picture.pixels is None:
        return f"{picture.tokens} tokens"
    *parts, _, height, width = picture.pixels.shape
    size = f"{width} x {height}"
    if math.prod(parts) > 1:
        size += f" in {math.prod(parts)} tiles or frames"
    return f"{size}, {picture.tokens} tokens"


def try_rows(samples: Sequence[Sample], encode: Encode, skips: Skips, trains: bool) -> Tried:
    """Load and tokenize each row, and record those that fail. Training needs most of its rows."""
    tried = Tried()
    skipped: list[Skip] = []
    usable = set()

    def attempt(sample: Sample) -> Row:
        row = encode(sample)
        usable.add(id(sample))  # the row's own sample may be a copy, with its boxes filled in
        return row

    # Encode the rows about one image together, so that it is loaded only once.
    groups = group_by_image(samples)
    chunks = [group[start : start + 64] for group in groups for start in range(0, len(group), 64)]
    with Bar("checking row", len(samples)) as bar:
        for chunk in chunks:
            rows, bad = packing.encode_rows([samples[index] for index in chunk], attempt)
            skipped += bad
            for row in rows:
                tried.lengths.append(len(row.ids))
                tried.supervised += sum(label != IGNORE for label in row.labels[1:])
                for picture in row.pictures:
                    tried.pictures[picture.key] = size_of(picture), picture.tokens
            bar.update(len(chunk))

    for path in {path for sample in samples if id(sample) in usable for path in sample.images}:
        with open_header(path) as file:
            tried.stretched += file.mode.startswith(("I", "F"))
    tried.usable = [sample for sample in samples if id(sample) in usable]
    skips.add(sorted(skipped), among=len(samples) if trains or not tried.usable else 0)
    skips.require_every_file(tried.usable, skipped)
    return tried


def write_samples(path: Path, samples: Sequence[Sample], inputs: set[str]) -> str:
    """Write the rows in a form that --data accepts, and return a message that says where."""
    if path.exists() and any(Path(file).exists() and path.samefile(file) for file in inputs):
        return f"{path} is the input, and is left as it was"
    with atomic(path) as file:
        file.writelines(json_line(sample.as_record()) for sample in samples)
    return f"they are in {path}"


# ----------------------------------------------------------------------------------------- the plan


def plan_steps(opts: Options, rows: int, tried: Tried) -> Iterator[str]:
    """Describe the tokens and steps. `rows` includes bad rows, which training skips only later."""
    tokens = sum(tried.lengths)
    yield f"tokens: {tokens:,} per epoch, of which {tried.supervised:,} are supervised"

    lengths = sorted(tried.lengths)
    median = lengths[len(lengths) // 2]
    p95 = lengths[math.ceil(0.95 * len(lengths)) - 1]
    shortest, longest = lengths[0], lengths[-1]
    yield f"lengths: shortest {shortest}, median {median}, 95th percentile {p95}, longest {longest}"

    per_step = (opts.batch_size or 1) * opts.grad_accum
    per_epoch = math.ceil(rows / per_step)
    steps = opts.max_steps or math.ceil((opts.epochs or 1) * per_epoch)
    epochs = steps / per_epoch
    yield (
        f"steps: {steps:,} of {per_step} rows on one device, {per_epoch:,} per epoch; "
        f"{round(epochs * tokens):,} tokens in all"
    )


def plan_defaults(opts: Options) -> Iterator[str]:
    """Describe the defaults that were inferred from the data."""
    asked = "varies by row" if opts.prompt_needed else repr(opts.question)
    yield f"question: {asked}; answers get up to {opts.max_new_tokens} new tokens"
    if opts.labels:
        yield f"labels, which validation chooses among: {', '.join(opts.labels)}"
    if opts.classes:
        yield f"classes, which validation also ranks: {', '.join(opts.classes)}"


def plan_images(opts: Options, tried: Sequence[Tried], sizes: memory.Sizes) -> Iterator[str]:
    pictures = {key: value for part in tried for key, value in part.pictures.items()}
    if not pictures:
        return
    counts = Counter(size for size, _ in pictures.values())
    yield f"images: {len(pictures):,}, resized to"
    for size, count in counts.most_common(5):
        yield f"  {size} ({count:,})"
    if len(counts) > 5:
        largest, _ = max(pictures.values(), key=lambda picture: picture[1])
        yield f"  and {len(counts) - 5} other sizes; the largest of all is {largest}"

    if stretched := sum(part.stretched for part in tried):
        yield f"  {stretched:,} have more than 8 bits per channel, and are min-max scaled per image"

    if not (opts.cache_gb and sizes.feature_width) or not opts.frozen_tower:
        yield "cache: none"
        return
    numel = sizes.feature_width * sum(tokens for _, tokens in pictures.values())
    gigabytes = 2 * numel / 1e9
    line = f"cache: {gigabytes:.3g} GB in half precision, and twice that in fp32"
    if gigabytes > opts.cache_gb:
        line += f"; --cache-gb {opts.cache_gb:g} holds {opts.cache_gb / gigabytes:.0%} of it"
    yield line


# ----------------------------------------------------------------------------------------- the page


def pieces(row: Row, decode: Decode) -> Iterator[tuple[str, bool]]:
    """Yield a row's text as spans, each with whether it is supervised."""

    def kind(pair: tuple[int, int]) -> tuple[bool, bool]:
        token, label = pair
        return token < 0, label != IGNORE

    pairs = zip(row.ids, row.labels, strict=True)
    for (is_image, supervised), run in itertools.groupby(pairs, kind):
        ids = [token for token, _ in run]
        yield f"<{len(ids)} image tokens>" if is_image else decode(ids), supervised


def show_picture(row: Row, number: int) -> str:
    """Return HTML that shows the exact pixels that the vision encoder gets, with any boxes."""
    picture, sample = row.pictures[number], row.sample
    if picture.pixels is None:
        return f"<p><small>{size_of(picture)}</small></p>"
    parts = picture.pixels.reshape(-1, *picture.pixels.shape[-3:])  # (parts, 3, height, width)
    images = [Image.fromarray(part.permute(1, 2, 0).numpy()) for part in parts[:16]]

    rectangles = ""
    if sample.objects and len(row.pictures) == len(sample.images):
        on_images = zip(sample.objects.boxes, sample.objects.images, strict=True)
        boxes = [box for box, image in on_images if image == number]
        rectangles = pages.outlines(boxes, sample.objects.sizes[number], pages.REFERENCE)

    if len(images) == 1:
        html = pages.picture(images[0], "the resized image", rectangles)
    else:
        html = "".join(pages.picture(image, "a tile or frame") for image in images)
        if rectangles:  # a box may lie across tiles, so it is shown on the whole image
            with open_header(sample.images[number]) as file:
                whole = ImageOps.exif_transpose(file).convert("RGB")
            whole.thumbnail((448, 448))
            html += pages.picture(whole, "the whole image", rectangles)
    return f"{html}<p><small>{size_of(picture)}</small></p>"


def show_row(row: Row, decode: Decode) -> str:
    text = ""
    for piece, supervised in pieces(row, decode):
        text += f"<mark>{escape(piece)}</mark>" if supervised else escape(piece)
    where = escape(f"{row.sample.file}, row {row.sample.row}: {len(row.ids)} tokens")
    images = "".join(show_picture(row, number) for number in range(len(row.pictures)))
    return (
        f"<section><div>{images}</div><div><small>{where}</small><pre>{text}</pre></div></section>"
    )


def write_page(path: Path, plan: str, rows: Sequence[Row], decode: Decode) -> None:
    body = f"<h1>vltune check</h1><pre>{escape(plan)}</pre>"
    body += "<p>Rows as the model sees them. The loss is on <mark>highlighted</mark> tokens.</p>"
    body += "".join(show_row(row, decode) for row in rows)
    with atomic(path) as file:
        file.write(pages.document("vltune check", STYLE, body).encode(errors="replace"))


def check(opts: Options, data: Data, encode: Encode, decode: Decode, sizes: memory.Sizes) -> None:
    """Try every row, write the usable ones, and plan the run."""
    samples, val, skips = data.as_read, data.val.samples, data.skips
    out = Path(opts.out)
    inputs = {sample.file for sample in (*samples, *val)}
    train = try_rows(samples, encode, skips, trains=True)
    where = write_samples(out / "samples.jsonl", train.usable, inputs)
    span = f"{min(train.lengths)} to {max(train.lengths)} tokens"
    lines = [f"{len(train.usable)} usable rows of {span}; {where}"]

    held_out = Tried()
    if val:
        held_out = try_rows(val, encode, skips, trains=False)
        where = write_samples(out / "val_samples.jsonl", held_out.usable, inputs)
        lines.append(f"{len(held_out.usable)} usable validation rows; {where}")

    lines += [f"{len(skips.all)} skipped", *by_cause(skips.all)]

    lines += plan_steps(opts, len(samples), train)
    lines += plan_defaults(opts)
    lines += plan_images(opts, [train, held_out], sizes)
    lines.append(memory.summary(opts, sizes, max(train.lengths)))
    plan = "\n".join(lines)
    print0(plan)

    # Take evenly spaced rows, so that each of the larger datasets is represented.
    shown = train.usable[:: math.ceil(len(train.usable) / ROWS_SHOWN)]
    rows, _ = packing.encode_rows(shown, encode)
    write_page(out / "check.html", plan, rows, decode)

    print0("The first row, with its supervised tokens in [[ ]]:")
    print0("".join(f"[[{text}]]" if marked else text for text, marked in pieces(rows[0], decode)))
    print0(f"{out / 'check.html'} shows {len(rows)} rows with their images")
    if len(data.train) > len(samples):
        print0(f"these chats train as {len(data.train)} rows, one per answer, which adds steps")

    # The plan is shown first, but a check must not pass what training would refuse.
    if skips.refusal:
        fail(skips.refusal)

"""Loads tokenizers strictly, and keeps users' text from being encoded as control tokens."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sentencepiece
import transformers

from vltune.errors import BadRow, fail, require
from vltune.files import read_optional

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")


def require_rows(folder: Path, tokens: int, rows: int | None) -> None:
    if rows and tokens > rows:
        fail(
            f"the tokenizer in {folder} has {tokens} tokens, and the embeddings only {rows} rows; "
            "call resize_token_embeddings on the model and save it again"
        )


def load_tokenizer(folder: Path, rows: int | None = None, **kwargs: Any) -> Any:
    """Load transformers' tokenizer, and check that it fits embeddings with `rows` rows."""
    # If the files are missing, transformers silently returns an empty tokenizer.
    missing = not any((folder / name).exists() for name in TOKENIZER_FILES)
    if (folder / "vocab.json").exists() and not (folder / "tokenizer.json").exists():
        missing = not (folder / "merges.txt").exists()
    if missing:
        fail(f"{folder} has no tokenizer files; copy them from the original model")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, **kwargs
        )
    except Exception as error:  # each format has its own errors
        reason = " ".join(str(error).split())[:150]
        if any(folder.glob("*.model")) and not (folder / "tokenizer.json").exists():
            require("protobuf", "google.protobuf")  # to read a sentencepiece file
        fail(f"cannot load the tokenizer in {folder} ({reason}); copy its files again")
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        cure = "copy tokenizer.json from the original model"
        fail(f"the tokenizer in {folder} has an empty vocabulary; {cure}")
    require_rows(folder, len(tokenizer), rows)
    return tokenizer


def require_same_text(answer: str, decoded: str) -> None:
    """Raise BadRow if an answer changed in the tokenizer, by more than spaces or Unicode forms."""

    def characters(text: str) -> str:
        return re.sub(r"[^\S\n\t]", "", unicodedata.normalize("NFKC", text).strip())

    if answer == decoded or characters(answer) == characters(decoded):
        return
    lost = "".join(Counter(characters(answer)) - Counter(characters(decoded)))
    loss = f"it loses {lost[:20]!r}" if lost else f"it becomes {decoded[:60]!r}"
    raise BadRow(
        f"this model's tokenizer cannot give the answer back: {loss}; "
        "rewrite the answer, or use another model"
    )


def sentence_pieces(file: Path) -> Any:
    """Load a sentencepiece tokenizer."""
    try:
        model = file.read_bytes()
        # sentencepiece 0.2.2 rejects a NUL piece, which InternLM2 has. Renaming it to 0xFF, which
        # never occurs in UTF-8, keeps all ids. The regex matches a one-byte piece in the protobuf.
        model = re.sub(rb"(\n[\x08\x0a]\n\x01)\x00(?=\x15)", b"\\1\xff", model, count=1)
        return sentencepiece.SentencePieceProcessor(model_proto=model or b"\0")
    except (OSError, RuntimeError):
        fail(f"cannot load the tokenizer {file}; copy it from the original model")


def text_of(pieces: Any, ids: list[int]) -> str:
    """Decode with `sentence_pieces`. A model may have more embeddings than there are pieces."""
    known = [i for i in ids if i < pieces.vocab_size()]
    return pieces.decode(known, out_type=bytes).replace(b"\xff", b"\0").decode() if known else ""


def added_to_pieces(folder: Path) -> dict[str, int]:
    """The tokens that a folder's JSON files add to its sentencepiece model."""
    listed = read_optional(folder / "tokenizer_config.json").get("added_tokens_decoder")
    if listed:
        return {token["content"]: int(i) for i, token in listed.items()}
    return read_optional(folder / "added_tokens.json")


def special_tokens(tokenizer: Any) -> dict[str, int]:
    """The added tokens that transformers encodes as plain text under `split_special_tokens`."""
    added = tokenizer.added_tokens_decoder.items()
    return {token.content: i for i, token in added if token.special}


class Added:
    """A vocabulary's added tokens.

    Those that match `control` mark roles, turn ends and images. They are plain text in a user's
    input, and dropped from answers. The rest, such as box or custom tokens, are kept in both.
    """

    def __init__(self, tokens: dict[str, int], control: str) -> None:
        self.hidden = {i for name, i in tokens.items() if re.fullmatch(control, name)}
        self.ids = {name: i for name, i in tokens.items() if i not in self.hidden}
        self.names = {i: name for name, i in tokens.items()}
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, plain: Callable[[str], list[int]]) -> list[int]:
        """`plain` encodes the text between the added tokens."""
        ids = []
        for piece in self.pattern.split(text):
            ids += [self.ids[piece]] if piece in self.ids else plain(piece)
        return ids

    def decode(self, ids: list[int], plain: Callable[[list[int]], str]) -> str:
        """`plain` decodes the ids between the added tokens."""
        text = ""
        run: list[int] = []
        for i in ids:
            if i in self.names:
                text += plain(run) + self.names[i]
                run = []
            else:
                run.append(i)
        return text + plain(run)

    def shown(self, ids: list[int]) -> list[int]:
        return [i for i in ids if i not in self.hidden]


def load_pieces(file: Path, control: str, rows: int) -> tuple[Any, Added]:
    """Load a sentencepiece tokenizer and its added tokens, which must fit `rows` embeddings."""
    tokenizer = sentence_pieces(file)
    added = Added(added_to_pieces(file.parent), control)
    highest = max([tokenizer.vocab_size() - 1, *added.ids.values()])
    require_rows(file.parent, highest + 1, rows)
    return tokenizer, added

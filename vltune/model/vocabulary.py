"""Tokenizers: loading them strictly, and keeping what users type apart from control tokens."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sentencepiece
import transformers

from vltune.errors import fail
from vltune.files import read_optional

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")


def require_rows(folder: Path, tokens: int, rows: int | None) -> None:
    if rows and tokens > rows:
        fail(
            f"the tokenizer in {folder} has {tokens} tokens, and the embeddings only {rows} rows; "
            "call resize_token_embeddings on the model and save it again"
        )


def load_tokenizer(folder: Path, rows: int | None = None, **how: Any) -> Any:
    """transformers' tokenizer, for embeddings with so many rows."""
    # Without its files, transformers makes an empty tokenizer and says nothing.
    missing = not any((folder / name).exists() for name in TOKENIZER_FILES)
    if (folder / "vocab.json").exists() and not (folder / "tokenizer.json").exists():
        missing = not (folder / "merges.txt").exists()
    if missing:
        fail(f"{folder} has no tokenizer files, such as tokenizer.json; copy them from the release")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, **how
        )
    except Exception as error:  # each format has its own errors
        reason = " ".join(str(error).split())[:150]
        fail(f"cannot load the tokenizer in {folder} ({reason}); copy its files again")
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        fail(
            f"the tokenizer in {folder} loads without its words; copy the release's tokenizer.json"
        )
    require_rows(folder, len(tokenizer), rows)
    return tokenizer


def sentence_pieces(file: Path) -> Any:
    """A sentencepiece tokenizer."""
    try:
        model = file.read_bytes()
        # Version 0.2.2 refuses a piece that is a NUL, as InternLM2 has. Renaming it to a byte that
        # no UTF-8 text holds keeps every id. These bytes start a piece of one character.
        model = re.sub(rb"(\n[\x08\x0a]\n\x01)\x00(?=\x15)", b"\\1\xff", model, count=1)
        return sentencepiece.SentencePieceProcessor(model_proto=model or b"\0")
    except (OSError, RuntimeError):
        fail(f"cannot load the tokenizer {file}; copy it from the release")


def text_of(pieces: Any, ids: list[int]) -> str:
    """Decode with `sentence_pieces`. A model may have more embeddings than there are pieces."""
    known = [number for number in ids if number < pieces.vocab_size()]
    return pieces.decode(known, out_type=bytes).replace(b"\xff", b"\0").decode() if known else ""


def added_to_pieces(folder: Path) -> dict[str, int]:
    """The tokens that a folder's JSON files add to its sentencepiece model."""
    listed = read_optional(folder / "tokenizer_config.json").get("added_tokens_decoder")
    if listed:
        return {token["content"]: int(number) for number, token in listed.items()}
    return read_optional(folder / "added_tokens.json")


def special_tokens(tokenizer: Any) -> dict[str, int]:
    """The added tokens that transformers splits up when it is told to keep text as text."""
    added = tokenizer.added_tokens_decoder.items()
    return {token.content: number for number, token in added if token.special}


class Added:
    """A vocabulary's added tokens.

    Those that match `control` mark roles, ends and images. Typed by a user they stay text, and they
    are hidden in answers. The others, such as box tokens and the user's own, are whole in both.
    """

    def __init__(self, tokens: dict[str, int], control: str) -> None:
        self.hidden = {number for name, number in tokens.items() if re.fullmatch(control, name)}
        self.ids = {name: number for name, number in tokens.items() if number not in self.hidden}
        self.names = {number: name for name, number in tokens.items()}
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
        for number in ids:
            if number in self.names:
                text += plain(run) + self.names[number]
                run = []
            else:
                run.append(number)
        return text + plain(run)

    def shown(self, ids: list[int]) -> list[int]:
        return [number for number in ids if number not in self.hidden]


def load_pieces(file: Path, control: str, rows: int) -> tuple[Any, Added]:
    """A sentencepiece tokenizer and the tokens added to it, for embeddings with so many rows."""
    tokenizer = sentence_pieces(file)
    added = Added(added_to_pieces(file.parent), control)
    highest = max([tokenizer.vocab_size() - 1, *added.ids.values()])
    require_rows(file.parent, highest + 1, rows)
    return tokenizer, added

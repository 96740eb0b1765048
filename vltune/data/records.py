"""A record under the names of COLUMNS, which notes what has been read of it."""

from typing import Any

from vltune.data.columns import columns_in, lookup, match_columns, plain_name, spread_columns


class Fields:
    def __init__(
        self, record: dict[str, Any], chosen: tuple[str, ...] = (), is_prompted: bool = False
    ) -> None:
        """`chosen` is --columns. `is_prompted` says that the user has given --prompt."""
        self.record = record
        self.columns = match_columns(tuple(record), chosen)
        self.turned_off = [pair.removesuffix("=none") for pair in chosen if pair.endswith("=none")]
        self.is_prompted = is_prompted
        self.used: dict[str, str] = {}  # from a column to its field
        self.unused_in_turns: set[str] = set()

    def __contains__(self, what: str) -> bool:
        return what in self.columns

    def peek(self, what: str) -> Any:
        return lookup(self.record, self.columns[what]) if what in self.columns else None

    def take(self, what: str) -> Any:
        if what in self.columns:
            self.used.update(dict.fromkeys(columns_in(self.columns[what]), what))
        return self.peek(what)

    def spread(self, what: str) -> list[str]:
        """The columns that a list is spread over."""
        taken = tuple(key for name in self.columns.values() for key in columns_in(name))
        return spread_columns(tuple(self.record), what, taken)

    def take_spread(self, what: str) -> list[Any]:
        keys = self.spread(what)
        self.used.update(dict.fromkeys(keys, what))
        return [self.record[key] for key in keys]

    def name(self, what: str) -> str:
        return plain_name(self.columns.get(what, ""))

    def unused(self) -> list[str]:
        return [key for key in self.record if key not in self.used]


def is_blank(value: Any) -> bool:
    return value is None or value in ([], {}) or str(value).strip() in ("", "[]")


def is_pair(row: Fields) -> bool:
    """A `rejected` that is true or false is a mark on the row's one answer."""
    rejected = row.peek("rejected")
    is_mark = isinstance(rejected, bool) or ("chosen" not in row and is_true_or_false(rejected))
    return not (is_blank(rejected) or is_mark)


def is_true_or_false(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "false")

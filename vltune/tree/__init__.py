"""The token tree: rows merged into packs, attention over them, generation and the fast path."""

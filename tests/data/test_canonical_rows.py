"""The three canonical shapes are read without the importers, and just as those read them."""

import random

from harness import write_lines
from PIL import Image

from vltune.data import rows
from vltune.data.sources import Source
from vltune.importers.reader import Importer
from vltune.options import Options

ORDINARY = ["red", "A cat.", "Is 2 < 3?", "两只猫", "a\nb", "007", "1.50", "nan", "None", "B", "?"]
ODD = [
    *("", " ", " a ", "<image>", "<image> a <image>", "<image2>", "<video>", "<audio>", "<bbox>"),
    *("<think>a</think>b", "<img>a.png</img>", "<ImageHere>", "\ud800", "a\0", "a.png", "N/A"),
    *("['a', 'b']", '["a"]', '[{"type": "text", "text": "a"}]', '{"a": 1.0}', "{'a': 1}", "{}"),
    *('{"text": "a"}', '{"type": "text", "text": "a"}', '{"original_width": 1}', 1, None, ["a"]),
]


def random_row(rng):
    def text():
        return rng.choice(ODD if rng.random() < 0.3 else ORDINARY)

    image = rng.choice(["a.png"] * 5 + ["./a.png", "gone.png", " a.png", "a"])
    roles = rng.choice(["ua", "sua", "uaua", "uau", "a"])
    names = {"s": "system", "u": "user", "a": "assistant"}
    messages = [{"role": names[role], "content": text()} for role in roles]
    shapes = [
        {"image": image, "caption": text()},
        {"image": image, "question": text(), "answer": text()},
        {"images": [image] * rng.randint(0, 2), "messages": messages},
    ]
    return rng.choice(shapes)


def test_whatever_is_read_as_canonical_is_what_the_importers_give(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        file = write_lines(tmp_path / "rows.jsonl", [random_row(rng)])
        file.write_text("\n" + file.read_text())
        if samples := rows.read_canonical(str(file), "Describe."):
            accepted += 1
            (entry,) = Importer(Options()).entries(Source(str(file), prompt="Describe."), ["train"])
            assert samples == entry.samples, file.read_text()
    assert accepted > 800

"""--mode check plans the run that training then makes, and shows its rows."""

import base64
import io
import re

import pytest
from harness import INTERNVL, QWEN, lines, steps, write_lines
from PIL import Image, ImageOps

from vltune.data import dataset


def check(script, data, out, capsys, *flags):
    capsys.readouterr()
    script.run("--mode", "check", "--data", data, "--out", out, *flags)
    return capsys.readouterr().out, (out / "check.html").read_text(encoding="utf-8")


def test_the_plan_is_what_training_does(script, captions, tmp_path, capsys):
    flags = ("--batch-size", 3, "--grad-accum", 1, "--epochs", 2, "--log-every", 1)
    plan, page = check(script, captions, tmp_path / "check", capsys, *flags)
    script.run("--data", captions, "--out", tmp_path / "run", *flags)
    assert f"steps: {len(steps(tmp_path / 'run'))} of 3 rows" in plan

    cached = sum(file.stat().st_size for file in (tmp_path / "run/cache").glob("*.features"))
    half_precision = float(re.search(r"cache: (\S+) GB", plan)[1]) * 1e9
    assert 2 * half_precision == pytest.approx(cached, rel=0.01, abs=4 * 256)  # with four headers
    assert "GPU memory" in plan and page.count("<section>") == 8 and "<mark>" in page


def test_the_plan_counts_tokens_and_gives_the_resized_sizes(captions, tmp_path, capsys):
    plan, page = check(QWEN, captions, tmp_path / "check", capsys, "--epochs", 3, "--prompt", "Hm?")
    prompter = QWEN.prompter()
    samples, _ = dataset.read_samples(str(captions), prompter.opts.but(prompt="Hm?"), ["train"])
    rows = [prompter.row(sample) for sample in samples]
    lengths = [len(row.ids) for row in rows]
    assert f"{3 * sum(lengths):,} tokens in all" in plan and f"longest {max(lengths)}" in plan

    _, height, width = rows[0].pictures[0].pixels.shape
    shown = base64.b64decode(re.search('base64,(.*?)"', page)[1])
    assert Image.open(io.BytesIO(shown)).size == (width, height)
    assert f"{width} x {height}" in plan


def test_the_page_marks_what_is_supervised_and_keeps_text_as_text(captions, tmp_path, capsys):
    row = {"image": "0.png", "question": "<script>", "answer": "<b>&"}
    _, page = check(QWEN, write_lines(captions, [row]), tmp_path / "check", capsys)
    assert "<mark>&lt;b&gt;&amp;&lt;|im_end|&gt;\n</mark>" in page
    assert "&lt;script&gt;" in page and "<script" not in page


@pytest.mark.parametrize("script_", [QWEN, INTERNVL], ids=["qwen2vl", "internvl"])
def test_the_page_draws_a_rows_boxes(script_, captions, tmp_path, capsys):
    objects = {"ref": ["tile"], "bbox": [[6, 15, 30, 45]]}
    row = {"image": "0.png", "question": "The <ref-object>?", "answer": "<bbox>"}
    write_lines(captions, [row | {"objects": objects}])
    _, page = check(script_, captions, tmp_path / "check", capsys)
    assert '<rect x="100" y="250" width="400" height="500"' in page
    assert "&lt;bbox&gt;" not in page
    assert lines(tmp_path / "check/samples.jsonl")[0]["objects"]["bbox"] == objects["bbox"]


def test_bad_rows_of_both_sets_are_counted_by_their_cause(captions, tmp_path, capsys):
    (tmp_path / "damaged.png").write_bytes(b"no image")
    names = ["0.png", "damaged.png", "https://example.org/a.png", "https://example.org/b.png"]
    val = write_lines(tmp_path / "val.jsonl", [{"image": name, "caption": "x"} for name in names])
    plan, _ = check(QWEN, captions, tmp_path / "check", capsys, "--val-data", val)
    assert "1 usable validation rows" in plan
    assert "3 skipped\n  2 x a URL is not fetched\n  1 x cannot read image" in plan


def test_an_image_is_not_decoded_again_for_each_question(decoder, captions, tmp_path, monkeypatch):
    decoded, upright = [], ImageOps.exif_transpose
    monkeypatch.setattr(ImageOps, "exif_transpose", lambda own: decoded.append(0) or upright(own))
    write_lines(
        captions, [{"image": "0.png", "question": f"{i}?", "answer": "x"} for i in range(9)]
    )
    decoder.losses(tmp_path / "eval", data=captions)
    assert len(decoded) == 2  # to try the file at the start, and for the batch

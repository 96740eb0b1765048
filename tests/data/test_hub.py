"""Parquet files and the hub's sets are read as `datasets` defines them."""

from pathlib import Path

import pytest
from harness import refusal
from huggingface_hub import errors
from test_data_faults import answers, embedded, folder, hub, load, write, write_parquet  # noqa: F401

datasets = pytest.importorskip("datasets")


def rows_saying(text):
    return [{"image": embedded("red"), "question": "?", "answer": text}]


def test_a_cards_splits_count_and_not_the_files_names(hub):  # noqa: F811
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n"
    for split, file in {"train": "one", "test": "train-like", "testmini": "mini"}.items():
        card += f"  - split: {split}\n    path: {file}.parquet\n"
        write_parquet(hub / f"{file}.parquet", rows_saying(split))
    write_parquet(hub / "unlisted.parquet", rows_saying("unlisted"))
    write({hub / "README.md": card + "---\n"})
    for place in ("hf://datasets/org/set", hub):
        assert answers(place, mode="train") == ["train"]
        assert answers(place, mode="eval") == ["test"]
        assert answers(place, mode="eval", split="testmini") == ["testmini"]


def test_a_partial_download_is_an_error():
    write_parquet("set/train-00000-of-00003.parquet", rows_saying("a"))
    assert "2 of the 3 shards" in refusal(load, "set")


def test_a_gated_set_says_to_log_in(hub, monkeypatch):  # noqa: F811
    def gated(*_, **__):
        raise errors.GatedRepoError.__new__(errors.GatedRepoError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", gated)
    assert "hf auth login" in refusal(load, "hf://datasets/org/gated")


def test_a_revision_is_part_of_the_address(hub):  # noqa: F811
    write({hub.parents[1] / "refs/v2": "1" * 40})
    write_parquet(hub.with_name("1" * 40) / "train.parquet", rows_saying("second"))
    assert answers("hf://datasets/org/set@v2") == ["second"]


def test_classes_at_any_depth_and_short_floats_are_as_they_were_typed():
    classes = datasets.ClassLabel(names=["cat", "dog", "eel"])
    inside = {"tags": datasets.List(classes), "price": datasets.Value("float32")}
    features = datasets.Features({"image": datasets.Value("string"), "answer": inside})
    row = {"image": str(Path("a.png").absolute()), "answer": {"tags": [0, 2], "price": 19.99}}
    datasets.Dataset.from_list([row], features).to_parquet("saved.pq")
    assert answers("saved.pq") == ['{"tags": ["cat", "eel"], "price": 19.99}']


@pytest.mark.parametrize("usual", ["config_name: default", "config_name: two\n  default: true"])
def test_of_several_parts_the_default_one_is_read(hub, usual):  # noqa: F811
    card = "---\nconfigs:\n- config_name: one\n  data_files: one.parquet\n"
    write({hub / "README.md": f"{card}- {usual}\n  data_files: two.parquet\n---\n"})
    for name in ("one", "two"):
        write_parquet(hub / f"{name}.parquet", rows_saying(name))
    assert answers("hf://datasets/org/set") == answers(hub) == ["two"]
    assert answers("hf://datasets/org/set/one") == ["one"]

"""Options, ordering, packing, sampling and scores."""

import random
import re

import pytest
import torch
from harness import QWEN, refusal

import common
from train_qwen2vl import Options
from vltune import options
from vltune.data import loader
from vltune.data.samples import Sample
from vltune.options import flag, help_texts
from vltune.run import config_merge
from vltune.scores import scoring
from vltune.tree import attention, packing
from vltune.tree.answers import Generation, pick_tokens
from vltune.tree.packing import IGNORE, Picture, Row

USUAL = ("--data", "a", "--model", QWEN.model)


def parse(*flags):
    return config_merge.resolve(Options, options.read_flags(Options, [*USUAL, *flags], ""))


def test_flags_win_over_the_config_file_in_either_spelling(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "lr: 1e-4\nbatch-size: 3\ntrain_vision: true\nlora_targets: q_proj\n"
    )
    opts = parse("--config", tmp_path / "a.yaml", "--batch_size", 5, "--no-train-vision")
    assert (opts.lr, opts.batch_size, opts.train_vision, opts.lora_targets) == (
        1e-4,
        5,
        False,
        ["q_proj"],
    )
    (tmp_path / "a.json").write_text('{"learning_rate": 1}')
    assert "learning_rate" in refusal(parse, "--config", tmp_path / "a.json")


@pytest.mark.parametrize(
    "flags",
    [
        "--lr -1",
        "--lr nan",
        "--lr inf",
        "--batch-size 0",
        "--epochs 1.5",
        "--top-p 2",
        "--quantize 2bit",
        "--x 1",
    ],
)
def test_a_flag_out_of_range_is_named(flags):
    assert flags.split()[0] in refusal(parse, *flags.split())


@pytest.mark.every_script
def test_help_lists_each_option_once_under_a_heading_with_its_own_text(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        script.run("--help")
    said = capsys.readouterr().out
    assert said.startswith(script.module.__doc__[:40]) and "\nOptimization:\n  --epochs" in said

    names = list(vars(script.module.Options()))
    assert sorted(re.findall(r"^  (--[\w-]+)", said, re.MULTILINE)) == sorted(map(flag, names))
    texts, _ = help_texts(script.module.Options)
    assert len({texts[name] for name in names}) == len(names)
    assert all(len(texts[name].split()) > 2 and "ignore[" not in texts[name] for name in names)


def test_a_flag_may_be_typed_with_underscores():
    assert parse("--batch_size", "3", "--no-share_prefix").batch_size == 3
    assert parse("--system=a_b").system == "a_b"


def random_rows(rng):
    pictures, rows = [Picture(str(i), rng.randint(1, 4), None, None) for i in range(3)], []
    for index in range(rng.randint(1, 12)):
        row = Row(Sample((), (), index=index), kind=rng.random() < 0.1)
        for _ in range(rng.randint(1, 3)):
            row.add(rng.choices([1, 2], k=rng.randint(1, 2)), supervised=rng.random() < 0.5)
            if rng.random() < 0.5:
                row.add_picture(rng.choice(pictures))
        row.add([rng.randint(1, 3)], supervised=True)
        rows.append(row)
    return rows


@pytest.mark.parametrize("seed", range(100))
def test_in_a_pack_each_token_sees_exactly_its_own_row_up_to_itself(seed):
    rng = random.Random(seed)
    rows = random_rows(rng)
    opts = Options(pack_tokens=rng.randint(1, 40), share_prefix=seed % 4 > 0)
    packs = packing.pack_rows(rows, opts, max_rows=5)
    assert [sample.index for pack in packs for sample in pack.samples] == list(range(len(rows)))
    for pack in packs:
        own = [rows[sample.index] for sample in pack.samples]
        assert len(own) == 1 or (
            len(pack.ids) <= opts.pack_tokens and len(own) <= 5 and len({r.kind for r in own}) == 1
        )
        mask = attention.whole_mask(torch.tensor(pack.starts), torch.tensor(pack.ends))
        vectors = [(p.key, k) for p in pack.pictures for k in range(p.tokens)]
        parts = zip(
            own,
            pack.last,
            pack.logit_positions.split(pack.counts),
            pack.targets.split(pack.counts),
            strict=True,
        )
        for row, last, sources, targets in parts:
            path, slots = (
                mask[last].nonzero()[:, 0],
                iter((p.key, k) for p in row.pictures for k in range(p.tokens)),
            )
            assert [vectors[-1 - i] if i < 0 else i for i in pack.ids[path]] == [
                next(slots) if i < 0 else i for i in row.ids
            ]
            assert pack.positions[0, path].tolist() == list(range(len(row.ids)))
            assert mask[path].sum(1).tolist() == list(range(1, len(row.ids) + 1))
            supervised = [
                (path[i - 1], label) for i, label in enumerate(row.labels) if i and label != IGNORE
            ]
            assert list(zip(sources, targets, strict=True)) == supervised


def test_rows_about_one_image_hold_its_tokens_once():
    rows = [Row(Sample((), ())) for _ in range(3)]
    for answer, row in enumerate(rows):
        row.add_picture(Picture("a", 100, None, None))
        row.add([answer], supervised=True)
    assert (
        len(packing.merge_rows(rows).ids) == 103
        and len(packing.merge_rows(rows, share_prefix=False).ids) == 303
    )


@pytest.mark.parametrize(
    ("opts", "sizes"),
    [
        (Options(pack_tokens=250), [130, 130]),
        (Options(pack_tokens=260), [260]),
        (Options(pack_tokens=120), [120, 110, 120, 110]),  # an image's rows alone are too many
    ],
)
def test_an_images_rows_stay_in_one_pack_if_they_fit(opts, sizes):
    rows = []
    for image in "ab":
        for answer in range(3):
            rows.append(Row(Sample((), ())))
            rows[-1].add_picture(Picture(image, 100, None, None))
            rows[-1].add([answer] * 10, supervised=True)
    assert [len(pack.ids) for pack in packing.pack_rows(rows, opts, max_rows=6)] == sizes


@pytest.mark.parametrize("seed", range(20))
def test_every_epoch_has_every_row_once_from_wherever_it_starts(seed):
    rng = random.Random(seed)
    samples = [Sample((str(rng.randrange(9)),), ()) for _ in range(50)]
    opts, rows = options.Options(seed=seed, group_size=rng.randint(1, 8)), rng.randint(1, 20)
    per_epoch = -(-50 // rows)
    order = list(loader.step_order(samples, opts, rows, range(2 * per_epoch)))
    first, second = sum(order[:per_epoch], []), sum(order[per_epoch:], [])
    assert sorted(first) == sorted(second) == list(range(50)) and first != second
    assert all(len(step) == rows for step in order[: per_epoch - 1])
    assert list(loader.step_order(samples, opts, rows, range(3, 2 * per_epoch))) == order[3:]


def test_the_rate_warms_up_and_follows_a_cosine():
    shares = [common.cosine_schedule(step, 104, 4 / 104) for step in range(104)]
    assert (
        shares[:5] == [0.25, 0.5, 0.75, 1, 1]
        and shares[54] == pytest.approx(0.5)
        and 0 < shares[-1] < 1e-3
    )


@pytest.mark.parametrize(
    ("changes", "allowed"),
    [
        ({"temperature": 0}, {1}),
        ({}, {0, 1, 2, 3}),
        ({"top_k": 3}, {1, 2, 3}),
        ({"top_p": 0.6}, {1, 3}),
        ({"top_p": 0}, {1}),
    ],
)
def test_sampling_keeps_to_top_k_and_top_p(changes, allowed):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(2000, -1)
    answers = [Generation(Sample((), (), index=index), (), 1, seed=0) for index in range(2000)]
    picked = pick_tokens(logits, answers, Options(temperature=1).but(**changes))
    assert set(picked.tolist()) == allowed

    chances = logits[0, sorted(allowed)].softmax(0)
    shares = picked.bincount(minlength=4)[sorted(allowed)] / 2000
    assert shares.tolist() == pytest.approx(chances.tolist(), abs=0.04)


@pytest.mark.parametrize(
    "text", ["一个绿色的三角形。", "красный круг", "लाल वृत्त", "วงกลมสีแดง", "빨간 원", "🙂🙂"]
)
def test_identical_text_scores_one_in_any_script(text):
    assert set(scoring.score(text, [text]).values()) == {1.0}
    assert scoring.score("something else", [text])["rougeL"] == 0


def test_english_agrees_with_rouge_score():
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(
        ["rouge1", "rouge2", "rougeL"]
    )
    rng, words = (
        random.Random(0),
        ["The", "the", "cat's", "x-ray", "3.5", "a_b", "is,", "“red”", "(no)", "."],
    )
    for _ in range(300):
        a, b = ("a " + " ".join(rng.choices(words, k=rng.randint(0, 12))) for _ in range(2))
        theirs = {name: value.fmeasure for name, value in scorer.score(b, a).items()}
        assert {name: scoring.score(a, [b])[name] for name in theirs} == pytest.approx(theirs)


def test_an_answer_is_scored_against_all_references():
    assert scoring.score(" Two.", ["2", "two"])["exact_match"] == 1
    assert scoring.score("-2", ["2"])["exact_match"] == 0

"""From answers to scores. All are computed from records: the lines of predictions.jsonl.

A script adds a metric of its own like this, and `--metrics` and `--best` then take its name:

    @api.metric
    def same_length(prediction: str, references: list[str]) -> float:
        return float(len(prediction) == len(references[0]))
"""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vltune.data import coordinates, splits
from vltune.data.samples import Sample, Skip
from vltune.errors import fail, require
from vltune.options import Options
from vltune.ranks import print0
from vltune.scores import metrics
from vltune.scores.metrics import UNSPACED, Mean, Scorer, composed, ratio
from vltune.tree.answers import Completion

Record = dict[str, Any]
Metric = Callable[[str, list[str]], float]

ALWAYS = ("rouge1", "rouge2", "rougeL", "exact_match")
OF_A_WHOLE_SET = ("cider", "bleu4", "cer", "map")
SHORT_ANSWER = 4  # words
OF_LABELS = ("label_accuracy", "auc")
OF_ONE_ANSWER: dict[str, Metric] = {
    "vqa": metrics.vqa,
    "anls": metrics.anls,
    "relaxed": metrics.relaxed,
    "json": metrics.json_f1,
}


def metric(function: Metric) -> Metric:
    """Make a function a metric, under its own name. Higher is better."""
    if function.__name__ in ("loss", "iou", *OF_LABELS, *ALWAYS, *OF_A_WHOLE_SET):
        fail(f"{function.__name__} is a metric already; give yours another name")
    OF_ONE_ANSWER[function.__name__] = function
    return function


def lower_is_better(name: str) -> bool:
    return name in ("loss", "cer") or name.endswith("_loss")


# ------------------------------------------------------------------------------------------ records


def as_record(sample: Sample, reply: Completion) -> Record:
    """A line of predictions.jsonl. The sample is as the model has it, with its boxes filled in."""
    record: Record = {"images": sample.images}
    if sample.videos:
        record["videos"] = sample.videos
    if sample.spans:
        record["start"], record["end"] = zip(*sample.spans, strict=True)
    record["prompt"] = sample.turns[-2].content
    record["reference"] = sample.turns[-1].content
    record["prediction"] = str(reply)
    record["references"] = sample.references
    record["truncated"] = reply.truncated
    record["input"] = sample.columns or {}
    record |= {"file": sample.file, "row": sample.row}
    if sample.group:
        record["group"] = sample.group

    for name in ("confidence", "probabilities", "thinking"):
        if getattr(reply, name) not in (None, ""):
            record[name] = getattr(reply, name)
    record |= reply.found.as_record()
    if sample.objects and (right := coordinates.right_answer(sample)) is not None:
        record |= right.as_record("reference_") or {"reference_boxes": []}
        image = sample.objects.images[-1] if sample.objects.images else -1
        if sample.images:
            record["image_size"] = sample.objects.sizes[image]
        if len(sample.images) > 1 and image >= 0:
            record["box_image"] = image
        if sample.crowds:
            record["crowds"] = sample.crowds
    return record


class Result(NamedTuple):
    sample: Sample
    loss: float  # summed over its supervised tokens
    tokens: int
    prediction: Completion = Completion("")
    scores: dict[str, float] | None = None  # a script's own, which are averaged over the rows

    def as_record(self) -> Record:
        losses: Record = {"loss": self.loss / self.tokens, "tokens": self.tokens}
        if self.scores:
            losses["scores"] = self.scores
        return as_record(self.sample, self.prediction) | losses


class Evaluation(NamedTuple):
    """What one rank found. `scores` are a script's own, already over all ranks."""

    results: list[Result]
    skipped: list[Skip]
    scores: dict[str, float]

    def add_row_scores(self, by_index: dict[int, dict[str, float]]) -> None:
        """Scores of single samples, by their `index`. Their means get confidence intervals."""
        for place, result in enumerate(self.results):
            self.results[place] = result._replace(scores=by_index.get(result.sample.index))


def results(pack: Any, losses: Tensor) -> list[Result]:
    """Deal a pack's token losses out to its samples."""
    parts = zip(pack.samples, losses.cpu().split(pack.counts), strict=True)
    return [Result(sample, own.sum().item(), len(own)) for sample, own in parts]


def references_of(record: Record) -> list[str]:
    """A file that other software wrote may have only `reference`."""
    references = record.get("references") or [record.get("reference")]
    return [composed(reference) for reference in references if reference]


def is_about_locating(record: dict[str, Any]) -> bool:
    """Whether a line has right boxes or points, if only an empty list of them."""
    is_empty_list = str(record.get("reference")).strip() == "[]"
    return "reference_boxes" in record or "reference_points" in record or is_empty_list


def media_of(record: Record) -> list[str]:
    return [*record.get("images", ()), *record.get("videos", ())]


def groups_of(records: Sequence[Record]) -> list[object]:
    """For each row, what its confidence intervals count as one unit: as a rule, its image."""
    if all("group" in record for record in records):
        return [record["group"] for record in records]
    known = splits.identities(path for record in records for path in media_of(record))
    return [
        tuple(known[path] for path in media_of(record))
        or (record.get("file"), record.get("row", n))
        for n, record in enumerate(records)
    ]


# ---------------------------------------------------------------------------- ROUGE and exact match


def words(text: str) -> list[str]:
    """Runs of letters and digits, or single characters in scripts that have no spaces."""
    text = composed(text).lower()
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text)
    if not kept.strip():
        return list("".join(text.split()))  # an answer of symbols alone
    return UNSPACED.sub(r" \1 ", kept).split()


def plain(text: str) -> str:
    """What has to be equal in an exact match: the text up to case, spacing and a last full stop."""
    return " ".join(composed(text).lower().split()).rstrip(".。 ")


def longest_common_subsequence(a: list[str], b: list[str]) -> int:
    """A row of the usual table is one number, whose zero bits are where the row rises."""
    places, everywhere = metrics.places_of(a), (1 << len(a)) - 1
    flat = everywhere
    for word in b:
        matched = flat & places[word]
        flat = ((flat + matched) | (flat - matched)) & everywhere
    return len(a) - flat.bit_count()


def f1(ours: Counter[Any], theirs: Counter[Any]) -> float:
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def pairs_in(text: list[str]) -> Counter[tuple[str, str]]:
    return Counter(zip(text, text[1:], strict=False))


def score(prediction: str, references: Sequence[str]) -> dict[str, float]:
    """ROUGE F1 without stemming, and exact match, each against the reference that suits it best."""
    ours = words(prediction)
    best = dict.fromkeys(ALWAYS, 0.0)
    for reference in dict.fromkeys(references):
        theirs = words(reference)
        in_order = longest_common_subsequence(ours, theirs)
        found = {
            "rouge1": f1(Counter(ours), Counter(theirs)),
            "rouge2": f1(pairs_in(ours), pairs_in(theirs)),
            "rougeL": 2 * in_order / max(1, len(ours) + len(theirs)),
            "exact_match": float(plain(prediction) == plain(reference)),
        }
        best = {name: max(best[name], found[name]) for name in ALWAYS}
    return best


# ----------------------------------------------------------------------------------- all the scores


def score_one(record: Record, names: Sequence[str]) -> dict[str, float]:
    """An answer's scores, as far as its record has something to compare it with."""
    prediction, references = composed(record["prediction"]), references_of(record)
    scores = {}
    if references:
        scores = score(prediction, references)
    for name in names:
        if name in OF_ONE_ANSWER and references:
            scores[name] = float(OF_ONE_ANSWER[name](prediction, references))
        if name == "iou" and is_about_locating(record):
            from vltune.scores import detection

            scores[name] = detection.iou(record)
    return scores


def verdict(record: Record, names: Sequence[str]) -> tuple[str, float, bool] | None:
    """The first of these metrics that can judge one answer, its score, and if that is right."""
    names = ["iou" if name == "map" else name for name in names]
    scores = score_one(record, names)
    for name in (*names, "exact_match"):
        if name in scores:
            enough = 1.0 if name == "json" else 0.5
            return name, scores[name], scores[name] >= enough
    return None


def on_rows(places: Sequence[int], scorer: Scorer) -> Scorer:
    """A scorer of some rows, as one of all."""
    index = np.array(places, dtype=int)
    return lambda times: scorer(times[index])


def one_for_each_row(records: Sequence[Record]) -> dict[int, Record]:
    """An evaluation has a line for each caption in a row's list, and each holds all of them."""
    first: dict[object, int] = {}
    for place, record in enumerate(records):
        key: object = place
        if "row" in record and len(references_of(record)) > 1:
            key = record.get("file"), record["row"], record.get("prompt")
        first.setdefault(key, place)
    return {place: records[place] for place in first.values()}


def of_captions(name: str, rows: dict[int, Record]) -> Scorer:
    """Each image or span counts once, against all its captions, however many rows they are in."""
    first: dict[str, int] = {}
    captions: dict[int, list[str]] = defaultdict(list)
    for place, record in rows.items():
        question = repr([record.get(key) for key in ("images", "videos", "start", "end", "prompt")])
        if references := references_of(record):
            captions[first.setdefault(question, place)] += map(metrics.caption_words, references)
    if not any(map(any, captions.values())):
        return lambda _times: 0.0  # no caption has a word

    predictions = [metrics.caption_words(rows[place]["prediction"]) for place in captions]
    measure = metrics.cider if name == "cider" else metrics.bleu4
    return on_rows(list(captions), measure(predictions, list(captions.values())))


def of_a_whole_set(name: str, rows: dict[int, Record]) -> Scorer:
    if name == "map":
        from vltune.scores import detection

        return detection.MeanAveragePrecision(
            {p: r for p, r in rows.items() if is_about_locating(r)}
        )
    if name == "cer":  # what is invented for a blank reference counts too
        rows = {p: r for p, r in rows.items() if references_of(r) or r.get("reference") == ""}
        edits = [
            metrics.character_edits(composed(record["prediction"]), references_of(record) or [""])
            for record in rows.values()
        ]
        return on_rows(
            list(rows), ratio([count for count, _ in edits], [size for _, size in edits])
        )
    return of_captions(name, rows)


def of_labels(rows: dict[int, Record]) -> dict[str, Scorer]:
    """If labels were ranked: how often the likeliest is right, and for two the area under ROC."""
    rows = {
        place: own for place, own in rows.items() if "probabilities" in own and references_of(own)
    }
    if not rows:
        return {}
    is_right = {}
    for place, record in rows.items():
        likeliest = max(record["probabilities"], key=record["probabilities"].get)
        is_right[place] = float(plain(likeliest) in map(plain, references_of(record)))
    found: dict[str, Scorer] = {"label_accuracy": Mean(is_right)}

    labels = list(next(iter(rows.values()))["probabilities"])
    truths = {place: plain(references_of(own)[0]) for place, own in rows.items()}
    truths = {place: truth for place, truth in truths.items() if truth in map(plain, labels)}
    if len(labels) == len(set(truths.values())) == 2:
        chances = [rows[place]["probabilities"][labels[0]] for place in truths]
        is_first = [truth == plain(labels[0]) for truth in truths.values()]
        found["auc"] = on_rows(list(truths), metrics.area_under_curve(chances, is_first))
    return found


def of_answers(records: Sequence[Record], names: Sequence[str]) -> dict[str, Scorer]:
    """ROUGE, exact match and the named metrics."""
    rows = one_for_each_row(records)
    values: dict[str, dict[int, float]] = defaultdict(dict)
    for place, record in rows.items():
        for name, value in score_one(record, names).items():
            values[name][place] = value

    found: dict[str, Scorer] = {name: Mean(own) for name, own in values.items()}
    found |= {name: of_a_whole_set(name, rows) for name in names if name in OF_A_WHOLE_SET}
    return found | of_labels(rows)


def of_records(
    records: Sequence[Record], names: Sequence[str], answered: bool = True
) -> dict[str, Scorer]:
    """The loss over all tokens, the scores of any answers, and a script's own scores of rows."""
    found: dict[str, Scorer] = {}
    if all("loss" in record and "tokens" in record for record in records):
        tokens = [record["tokens"] for record in records]
        means = [math.nan if record["loss"] is None else record["loss"] for record in records]
        found["loss"] = ratio(np.multiply(means, tokens).tolist(), tokens)
    if answered:
        found |= of_answers(records, names)

    values: dict[str, dict[int, float]] = defaultdict(dict)
    for place, record in enumerate(records):
        for name, value in record.get("scores", {}).items():
            values[name][place] = value
    return found | {name: Mean(own) for name, own in values.items()}


def primary_metric(records: Sequence[Record], names: Sequence[str], answered: bool = True) -> str:
    """The first metric that was asked for, or else one that suits the data."""
    if names:
        return names[0]
    if not answered:
        return "loss"
    located = list(filter(is_about_locating, records))
    if 2 * len(located) > len(records) and any(r.get("reference_boxes") for r in located):
        return "map"
    if 2 * len(located) > len(records) and any(r.get("reference_points") for r in located):
        return "iou"

    references = [found[0] for found in map(references_of, records) if found]
    if not references:  # GRPO's rows need none
        return next(iter(records[0].get("scores", ())), "loss")
    documents = [isinstance(metrics.parsed(text), dict | list) for text in references]
    if 2 * sum(documents) > len(references):
        return "json"
    is_short = np.median([len(words(text)) for text in references]) <= SHORT_ANSWER
    return "exact_match" if is_short or "probabilities" in records[0] else "rougeL"


def of_an_evaluation(records: Sequence[Record], opts: Options) -> tuple[dict[str, Scorer], str]:
    """The scores that the options ask for, and the primary metric, which is among them."""
    names, answered = chosen(opts), opts.max_new_tokens > 0
    primary = primary_metric(records, names, answered)
    return of_records(records, names or [primary], answered), primary


def value_of(scorer: Scorer, rows: int) -> float:
    return scorer(np.ones(rows))


def values_of(scorers: dict[str, Scorer], rows: int) -> dict[str, float]:
    return {name: value_of(scorer, rows) for name, scorer in scorers.items()}


def score_all(records: Sequence[Record], names: Sequence[str]) -> dict[str, float]:
    return values_of(of_answers(records, names), len(records))


def chosen(opts: Options) -> list[str]:
    """The metrics that a run asks for. --best implies its own."""
    names = [opts.best, *opts.metrics] if opts.best else opts.metrics
    return list(dict.fromkeys(names))


def summarise(results: Sequence[Result], opts: Options) -> dict[str, float]:
    records = [result.as_record() for result in results]
    return values_of(of_records(records, chosen(opts), opts.max_new_tokens > 0), len(records))


# -------------------------------------------------------------------------- before any weights load


def require_known(names: Sequence[str], others: Sequence[str] = ()) -> None:
    known = [*OF_A_WHOLE_SET, *OF_ONE_ANSWER, "iou", *OF_LABELS, *ALWAYS, *others]
    for name in names:
        if name not in known:
            fail(f"there is no metric {name!r} for --metrics or --best; take {', '.join(known)}")
        if name in ("cider", "bleu4"):
            require("pycocoevalcap")


def why_always_zero(name: str, records: Sequence[Record]) -> str | None:
    """What keeps even the right answers from scoring, if anything does."""
    references = [references_of(record) for record in records]
    if name == "vqa" and all(len(own) < 2 for own in references):
        return "it needs every annotator's answer, repeats too; list them under `answers`"
    if name == "json" and all(
        metrics.parsed(a) is metrics.INVALID for own in references for a in own
    ):
        return "no reference is valid JSON"
    subjects = {repr((record.get("images"), record.get("videos"))) for record in records}
    if name == "cider" and len(subjects) < 2:
        return "it weighs words by how few images have them, so it needs several images"
    return None


def require_references(names: Sequence[str], records: Sequence[Record]) -> None:
    for name in names:
        if name in ("iou", "map"):
            if not any(map(is_about_locating, records)):
                fail(f"the metric {name} needs answers with boxes: typed, or under `objects`")
        elif not any(map(references_of, records)):
            fail(f"the metric {name} needs answers to compare with, and no row has one")
        elif reason := why_always_zero(name, records):
            print0(f"warning: {name} will be 0 whatever the model says: {reason}")


def require_scorable(samples: Sequence[Sample], opts: Options) -> None:
    """Fail now on what would otherwise fail at the first evaluation, or never take effect."""
    from_the_script = ("loss", *opts.own_scores)
    names = chosen(opts)
    require_known(names, from_the_script)

    if not samples:
        cure = "give --val-data, --val-split or --val-fraction"
        if opts.best or opts.patience:
            fail(f"--best and --patience need validation rows; {cure}")
        if opts.metrics or opts.val_rows:
            print0(f"warning: --metrics and --val-rows have no validation rows to act on; {cure}")
        return

    labels = opts.labels or opts.classes
    if "label_accuracy" in names and not labels:
        fail("the metric label_accuracy is for a choice among answers; give them as --labels")
    if "auc" in names and len(labels) != 2:
        fail("the metric auc is for a choice between two answers; give them as --labels A B")
    of_text = [name for name in names if name not in from_the_script]
    if not of_text:
        return
    if not opts.max_new_tokens:
        fail(f"the metric {of_text[0]} scores generated answers; raise --max-new-tokens above 0")
    records = [as_record(sample, Completion("")) for sample in samples]
    if opts.best and (reason := why_always_zero(opts.best, records)):
        fail(f"--best {opts.best} would be 0 at every step: {reason}")
    require_references(of_text, records)

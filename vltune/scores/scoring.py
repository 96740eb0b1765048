"""Computes all scores from records, which are the lines of predictions.jsonl.

A script adds a metric of its own like this, and `--metrics` and `--best` then take its name:

    @api.metric
    def same_length(prediction: str, references: list[str]) -> float:
        return float(len(prediction) == len(references[0]))
"""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vltune.data import documents, splits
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


def on_use(module: str, name: str) -> Metric:
    """A metric whose module is imported only by a run that computes it."""
    return lambda *texts: getattr(import_module(f"vltune.scores.{module}"), name)(*texts)


OF_ONE_ANSWER: dict[str, Metric] = {
    "vqa": on_use("benchmarks", "vqa"),
    "anls": on_use("benchmarks", "anls"),
    "relaxed": on_use("benchmarks", "relaxed"),
    "json": on_use("fields", "json_f1"),
    "valid_json": on_use("fields", "valid_json"),
}


def metric(function: Metric) -> Metric:
    """Register a function as a metric under its name, which `lower_is_better` goes by."""
    if function.__name__ in ("loss", "iou", *OF_LABELS, *ALWAYS, *OF_A_WHOLE_SET):
        fail(f"{function.__name__} is a metric already; give yours another name")
    OF_ONE_ANSWER[function.__name__] = function
    return function


# ------------------------------------------------------------------------------------------ records


def as_record(sample: Sample, reply: Completion) -> Record:
    """Return a line of predictions.jsonl. `sample` must have its boxes written into its text."""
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
    if reply.fields:
        record |= {"fields": reply.fields, "logprobs": reply.logprobs}
    record |= reply.found.as_record()
    if not sample.objects:
        return record

    from vltune.data import coordinates

    if (truth := coordinates.right_answer(sample)) is not None:
        record |= truth.as_record("reference_") or {"reference_boxes": []}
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
    scores: dict[str, float] | None = None  # a script's per-row scores, which are averaged

    def as_record(self) -> Record:
        losses: Record = {"loss": self.loss / self.tokens, "tokens": self.tokens}
        if self.scores:
            losses["scores"] = self.scores
        return as_record(self.sample, self.prediction) | losses


class Evaluation(NamedTuple):
    """One rank's evaluation results. `scores` are a script's own, already reduced over ranks."""

    results: list[Result]
    skipped: list[Skip]
    scores: dict[str, float]

    def add_row_scores(self, by_index: dict[int, dict[str, float]]) -> None:
        """Add per-sample scores, keyed by `sample.index`. Their means get confidence intervals."""
        for i, result in enumerate(self.results):
            self.results[i] = result._replace(scores=by_index.get(result.sample.index))


def results(pack: Any, losses: Tensor) -> list[Result]:
    """Split a pack's token losses by sample."""
    parts = zip(pack.samples, losses.cpu().split(pack.counts), strict=True)
    return [Result(sample, part.sum().item(), len(part)) for sample, part in parts]


def references_of(record: Record) -> list[str]:
    """Return a record's reference answers. A file from other software may have only `reference`."""
    references = record.get("references") or [record.get("reference")]
    return [composed(reference) for reference in references if reference]


def is_about_locating(record: dict[str, Any]) -> bool:
    """Whether a record has ground-truth boxes or points, even an empty list of them."""
    is_empty_list = str(record.get("reference")).strip() == "[]"
    return "reference_boxes" in record or "reference_points" in record or is_empty_list


def media_of(record: Record) -> list[str]:
    return [*record.get("images", ()), *record.get("videos", ())]


def groups_of(records: Sequence[Record]) -> list[object]:
    """Return each row's cluster for the bootstrap, which is usually its image."""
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
    """Split into runs of letters and digits, or into characters in scripts without spaces."""
    text = composed(text).lower()
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text)
    if not kept.strip():
        return list("".join(text.split()))  # an answer of symbols alone
    return UNSPACED.sub(r" \1 ", kept).split()


def plain(text: str) -> str:
    """Normalize case, whitespace and a final full stop, for exact match."""
    return " ".join(composed(text).lower().split()).rstrip(".。 ")


def longest_common_subsequence(a: list[str], b: list[str]) -> int:
    """Bit-parallel LCS length. A DP row is one integer, whose zero bits mark where it increases."""
    masks, all_ones = metrics.places_of(a), (1 << len(a)) - 1
    flat = all_ones
    for word in b:
        matched = flat & masks[word]
        flat = ((flat + matched) | (flat - matched)) & all_ones
    return len(a) - flat.bit_count()


def f1(ours: Counter[Any], theirs: Counter[Any]) -> float:
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def pairs_in(text: list[str]) -> Counter[tuple[str, str]]:
    return Counter(zip(text, text[1:], strict=False))


def score(prediction: str, references: Sequence[str]) -> dict[str, float]:
    """Return ROUGE F1 (without stemming) and exact match, each against its best reference."""
    ours = words(prediction)
    best = dict.fromkeys(ALWAYS, 0.0)
    for reference in dict.fromkeys(references):
        theirs = words(reference)
        lcs = longest_common_subsequence(ours, theirs)
        scores = {
            "rouge1": f1(Counter(ours), Counter(theirs)),
            "rouge2": f1(pairs_in(ours), pairs_in(theirs)),
            "rougeL": 2 * lcs / max(1, len(ours) + len(theirs)),
            "exact_match": float(plain(prediction) == plain(reference)),
        }
        best = {name: max(best[name], scores[name]) for name in ALWAYS}
    return best


# ----------------------------------------------------------------------------------- all the scores


def score_one(record: Record, names: Sequence[str]) -> dict[str, float]:
    """Return the per-row metrics for which the record has a reference."""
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
    """Return the first metric that applies to a record, its score, and whether that is correct."""
    names = ["iou" if name == "map" else name for name in names]
    scores = score_one(record, names)
    for name in (*names, "exact_match"):
        if name in scores:
            threshold = 1.0 if name == "json" else 0.5
            return name, scores[name], scores[name] >= threshold
    return None


def on_rows(places: Sequence[int], scorer: Scorer) -> Scorer:
    """Turn a scorer of the rows at `places` into one that takes the weights of all rows."""
    index = np.array(places, dtype=int)
    return lambda weights: scorer(weights[index])


def one_for_each_row(records: Sequence[Record]) -> dict[int, Record]:
    """Keep one record per data row. A row with several captions is evaluated once per caption."""
    first: dict[object, int] = {}
    for index, record in enumerate(records):
        key: object = index
        if "row" in record and len(references_of(record)) > 1:
            key = record.get("file"), record["row"], record.get("prompt")
        first.setdefault(key, index)
    return {index: records[index] for index in first.values()}


def of_captions(name: str, rows: dict[int, Record]) -> Scorer:
    """Score each image or video span once against all its captions, even from several rows."""
    from vltune.scores import benchmarks

    first: dict[str, int] = {}
    captions: dict[int, list[str]] = defaultdict(list)
    for index, record in rows.items():
        question = repr([record.get(key) for key in ("images", "videos", "start", "end", "prompt")])
        if references := references_of(record):
            captions[first.setdefault(question, index)] += map(benchmarks.caption_words, references)
    if not any(map(any, captions.values())):
        return lambda _weights: 0.0  # no caption has a word

    predictions = [benchmarks.caption_words(rows[index]["prediction"]) for index in captions]
    measure = benchmarks.cider if name == "cider" else benchmarks.bleu4
    return on_rows(list(captions), measure(predictions, list(captions.values())))


def of_a_whole_set(name: str, rows: dict[int, Record]) -> Scorer:
    if name == "map":
        from vltune.scores import detection

        return detection.MeanAveragePrecision(
            {p: r for p, r in rows.items() if is_about_locating(r)}
        )
    if name == "cer":  # text predicted for an empty reference counts too
        from vltune.scores import benchmarks

        rows = {p: r for p, r in rows.items() if references_of(r) or r.get("reference") == ""}
        edits = [
            benchmarks.character_edits(
                composed(record["prediction"]), references_of(record) or [""]
            )
            for record in rows.values()
        ]
        return on_rows(
            list(rows), ratio([count for count, _ in edits], [size for _, size in edits])
        )
    return of_captions(name, rows)


def of_labels(rows: dict[int, Record]) -> dict[str, Scorer]:
    """If labels were ranked, return scorers of top-1 accuracy and, for two labels, of ROC AUC."""
    rows = {i: row for i, row in rows.items() if "probabilities" in row and references_of(row)}
    if not rows:
        return {}
    is_right = {}
    for i, record in rows.items():
        likeliest = max(record["probabilities"], key=record["probabilities"].get)
        is_right[i] = float(plain(likeliest) in map(plain, references_of(record)))
    scorers: dict[str, Scorer] = {"label_accuracy": Mean(is_right)}

    labels = list(next(iter(rows.values()))["probabilities"])
    truths = {i: plain(references_of(row)[0]) for i, row in rows.items()}
    truths = {i: truth for i, truth in truths.items() if truth in map(plain, labels)}
    if len(labels) == len(set(truths.values())) == 2:
        probabilities = [rows[i]["probabilities"][labels[0]] for i in truths]
        is_first = [truth == plain(labels[0]) for truth in truths.values()]
        scorers["auc"] = on_rows(list(truths), metrics.area_under_curve(probabilities, is_first))
    return scorers


def of_answers(records: Sequence[Record], names: Sequence[str]) -> dict[str, Scorer]:
    """Return scorers of ROUGE, exact match and the named metrics."""
    rows = one_for_each_row(records)
    if "json" in names:
        names = [*names, "valid_json"]
    values: dict[str, dict[int, float]] = defaultdict(dict)
    for index, record in rows.items():
        for name, value in score_one(record, names).items():
            values[name][index] = value
    if "json" in names:
        from vltune.scores import fields

        answers = {i: (row["prediction"], references_of(row)) for i, row in rows.items()}
        values |= fields.top_level(answers)

    scorers: dict[str, Scorer] = {name: Mean(per_row) for name, per_row in values.items()}
    scorers |= {name: of_a_whole_set(name, rows) for name in names if name in OF_A_WHOLE_SET}
    return scorers | of_labels(rows)


def of_records(
    records: Sequence[Record], names: Sequence[str], answered: bool = True
) -> dict[str, Scorer]:
    """Return scorers of the per-token loss, of any answers, and of a script's per-row scores."""
    scorers: dict[str, Scorer] = {}
    if all("loss" in record and "tokens" in record for record in records):
        tokens = [record["tokens"] for record in records]
        means = [math.nan if record["loss"] is None else record["loss"] for record in records]
        scorers["loss"] = ratio(np.multiply(means, tokens).tolist(), tokens)
    if answered:
        scorers |= of_answers(records, names)

    values: dict[str, dict[int, float]] = defaultdict(dict)
    for index, record in enumerate(records):
        for name, value in record.get("scores", {}).items():
            values[name][index] = value
    return scorers | {name: Mean(per_row) for name, per_row in values.items()}


def primary_metric(records: Sequence[Record], names: Sequence[str], answered: bool = True) -> str:
    """Return the first requested metric, or else one that suits the data."""
    if names:
        return names[0]
    if not answered:
        return "loss"
    located = list(filter(is_about_locating, records))
    if 2 * len(located) > len(records) and any(r.get("reference_boxes") for r in located):
        return "map"
    if 2 * len(located) > len(records) and any(r.get("reference_points") for r in located):
        return "iou"

    references = [refs[0] for refs in map(references_of, records) if refs]
    if not references:  # GRPO's rows need none
        return next(iter(records[0].get("scores", ())), "loss")
    if documents.are_documents(references):
        return "json"
    is_short = np.median([len(words(text)) for text in references]) <= SHORT_ANSWER
    return "exact_match" if is_short or "probabilities" in records[0] else "rougeL"


def of_an_evaluation(records: Sequence[Record], opts: Options) -> tuple[dict[str, Scorer], str]:
    """Return the scorers that the options ask for, and the name of the primary metric."""
    names, answered = chosen(opts), opts.max_new_tokens > 0
    primary = primary_metric(records, names, answered)
    return of_records(records, names or [primary], answered), primary


def worth_showing(names: Collection[str], primary: str = "") -> list[str]:
    """Leave out ROUGE-1 and ROUGE-2, and for JSON, whose keys alone would score, ROUGE-L too."""
    hidden = ("rouge1", "rouge2", "rougeL") if "valid_json" in names else ("rouge1", "rouge2")
    return [name for name in names if name == primary or name not in hidden]


def value_of(scorer: Scorer, rows: int) -> float:
    return scorer(np.ones(rows))


def values_of(scorers: dict[str, Scorer], rows: int) -> dict[str, float]:
    return {name: value_of(scorer, rows) for name, scorer in scorers.items()}


def score_all(records: Sequence[Record], names: Sequence[str]) -> dict[str, float]:
    return values_of(of_answers(records, names), len(records))


def chosen(opts: Options) -> list[str]:
    """Return the metrics that a run asks for: that of --best, and then --metrics."""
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
            fail(f"there is no metric {name!r} for --metrics or --best; choose {', '.join(known)}")
        if name in ("cider", "bleu4"):
            require("pycocoevalcap")


def why_always_zero(name: str, records: Sequence[Record]) -> str | None:
    """Return the reason why even correct answers would score 0 in this metric, if any."""
    references = [references_of(record) for record in records]
    if name == "vqa" and all(len(refs) < 2 for refs in references):
        return "it needs every annotator's answer, including repeats; list them under `answers`"
    if name == "json" and all(
        documents.parsed(a) is documents.INVALID for refs in references for a in refs
    ):
        return "no reference is valid JSON"
    subjects = {repr((record.get("images"), record.get("videos"))) for record in records}
    if name == "cider" and len(subjects) < 2:
        return "it weights n-grams by inverse document frequency, so it needs several images"
    return None


def require_references(names: Sequence[str], records: Sequence[Record]) -> None:
    for name in names:
        if name in ("iou", "map"):
            if not any(map(is_about_locating, records)):
                fail(f"the metric {name} needs boxes, in the answer text or under `objects`")
        elif not any(map(references_of, records)):
            fail(f"the metric {name} needs reference answers, and no row has one")
        elif reason := why_always_zero(name, records):
            print0(f"warning: {name} will be 0 whatever the model says: {reason}")


def require_scorable(samples: Sequence[Sample], opts: Options) -> None:
    """Fail now on what would otherwise fail at the first evaluation, or never take effect."""
    from_the_script = ("loss", *opts.own_scores)
    names = chosen(opts)
    require_known(names, from_the_script)

    if not samples:
        fix = "give --val-data, --val-split or --val-fraction"
        if opts.best or opts.patience:
            fail(f"--best and --patience need validation rows; {fix}")
        if opts.metrics or opts.val_rows:
            print0(f"warning: --metrics and --val-rows need validation rows to take effect; {fix}")
        return

    labels = opts.labels or opts.classes
    if "label_accuracy" in names and not labels:
        fail("the metric label_accuracy is for classification; give the classes as --labels")
    if "auc" in names and len(labels) != 2:
        fail("the metric auc is for binary classification; give the classes as --labels A B")
    of_text = [name for name in names if name not in from_the_script]
    if not of_text:
        return
    if not opts.max_new_tokens:
        fail(f"the metric {of_text[0]} scores generated answers; raise --max-new-tokens above 0")
    records = [as_record(sample, Completion("")) for sample in samples]
    if opts.best and (reason := why_always_zero(opts.best, records)):
        fail(f"--best {opts.best} would be 0 at every step: {reason}")
    require_references(of_text, records)

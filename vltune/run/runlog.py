"""Logging to the console and the run folder. Nothing here affects training."""

import hashlib
import importlib
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from vltune.data.samples import Skip
from vltune.data.skips import Skips
from vltune.errors import require
from vltune.files import append_json, copy_file, read_log, write_json
from vltune.options import Options
from vltune.progress import Bar
from vltune.ranks import all_gather_object, print0, rank, world_size
from vltune.run import runs, summary
from vltune.run.validation import Scored
from vltune.scores import intervals, scoring, thresholds
from vltune.scores.scoring import Evaluation, Result
from vltune.tree.packing import Batch


def peak_memory_gb(device: str) -> float:
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated() / 1e9
    if sys.platform == "win32":
        return math.nan
    unit = 1 if sys.platform == "darwin" else 1024
    return importlib.import_module("resource").getrusage(0).ru_maxrss * unit / 1e9


at_the_end = ExitStack()  # closed when the command ends, even after an error


class RunLog(ExitStack):
    """A run's log. Every rank counts its rows and tokens, and rank 0 writes."""

    def __init__(self, opts: Options, skips: Skips) -> None:
        super().__init__()
        self.opts = opts
        self.out = Path(opts.out)
        self.skips = skips
        self.writers: list[Callable[[dict[str, Any], int], object]] = []
        self.profiler: Any = None
        self.history: dict[int, dict[str, Any]] = {}  # the metrics at each evaluated step

        # This rank's counts since they were last summed across ranks.
        self.fresh = Counter[str]()
        self.fresh_skips: list[Skip] = []
        self.totals = Counter[str]()
        self.enough = 0

    # ------------------------------------------------------------------------------------- training

    def start(self, config: dict[str, Any], step: int, steps: int, rows: int) -> None:
        """Start or resume logging at `step` of `steps`, for a dataset of `rows` rows."""
        at_the_end.enter_context(self)
        self.steps = steps
        self.per_epoch = math.ceil(rows / config["rows_per_step"])
        # After this many rows, the run fails if most of them were bad.
        self.enough = min(rows, 200, steps * config["rows_per_step"])
        self.mark = time.perf_counter(), Counter[str]()  # throughput is measured from here
        self.speed: float | None = None
        self.bar = self.enter_context(Bar("step", steps, done=step, warms_up=True))

        # Drop what was logged after the checkpoint, as those steps will be repeated.
        lines = read_log(self.out / "log.jsonl") if step and rank() == 0 else []
        lines = [line for line in lines if line["step"] <= (step if "lr" in line else step - 1)]
        for line in all_gather_object(list(filter(summary.is_an_evaluation, lines)))[0]:
            metrics = {name[4:]: value for name, value in line.items() if name.startswith("val_")}
            self.history[line["step"]] = metrics
        if step and rank() == 0 and self.opts.began_in_format == 4:
            runs.migrations().record_decoding(self.out, summary.DECODING)
        if not (self.out / "log.jsonl").exists():
            runs.set_aside_scores(self.out)
        if rank() == 0:
            write_json(self.out / "log.jsonl", *lines)
            write_json(self.out / "config.json", config)
            self.open_dashboards(config, step)
            if self.opts.profile and step < steps:
                self.open_profiler(warmup=1 if steps - step > 1 else 0)

    def open_dashboards(self, config: dict[str, Any], step: int) -> None:
        if "tensorboard" in self.opts.report_to:
            writer = require("tensorboard", "torch.utils.tensorboard").SummaryWriter
            board = writer(self.out / "tensorboard", purge_step=step + 1 if step else None)
            self.enter_context(board)
            self.writers.append(
                lambda values, at: [board.add_scalar(*pair, at) for pair in values.items()]
            )
        if "wandb" in self.opts.report_to:
            id_file = self.out / "wandb-id"  # so that --resume continues the same wandb run
            if not (step and id_file.exists()):
                id_file.write_text(hashlib.sha1(os.urandom(16)).hexdigest()[:12])
            names = {"id": id_file.read_text()}
            names["project"] = os.environ.get("WANDB_PROJECT") or "vltune"
            names["name"] = os.environ.get("WANDB_NAME") or self.out.name
            run = require("wandb").init(**names, resume="allow", dir=self.out, config=config)
            self.writers.append(self.enter_context(run).log)

    def open_profiler(self, warmup: int) -> None:
        profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=3, repeat=1),
            on_trace_ready=lambda done: done.export_chrome_trace(str(self.out / "trace.json")),
        )
        self.profiler = self.enter_context(profiler)

    def note(self, batch: Batch) -> None:
        """Count this rank's rows and tokens in a step."""
        tokens = sum(len(row.ids) for row in batch.rows)
        self.fresh.update(rows=len(batch.rows), tokens=tokens, bad=len(batch.skipped))
        self.fresh_skips += batch.skipped

    def add_up(self) -> None:
        """Sum the counts across ranks, record the bad rows, and fail if most rows are bad."""
        for counts, skipped in all_gather_object((self.fresh, self.fresh_skips)):
            self.totals.update(counts)
            self.skips.add(skipped)
        self.fresh, self.fresh_skips = Counter(), []

        bad = self.totals["bad"]
        total = self.totals["rows"] + bad
        if bad and total >= self.enough:
            self.skips.require_most(bad, total, next(reversed(self.skips.all)))

    def step(self, step: int, **values: Any) -> None:
        """Log a finished step. Its `loss` is None if it had no usable row."""
        is_logged = step % self.opts.log_every == 0 or step in (1, self.steps)
        if is_logged or world_size() == 1:  # avoids a collective op on every step
            self.add_up()
        if is_logged:
            seconds = time.perf_counter() - self.mark[0]
            done = self.totals - self.mark[1]
            self.speed = done["rows"] / seconds
            self.write(
                step,
                epoch=step / self.per_epoch,
                **values,
                samples_per_s=self.speed,
                tokens_per_s=done["tokens"] / seconds,
                peak_memory_gb=peak_memory_gb(self.opts.device),
            )
            self.mark = time.perf_counter(), self.totals.copy()

        self.bar.status = f"loss {values['loss'] or 0:.3f}"
        if self.speed is not None:
            self.bar.status += f", {self.speed:.1f} samples/s"
        self.bar.update()
        if step == self.steps:
            print0(str(self.bar))
        if self.profiler:
            self.profiler.step()

    def write(self, step: int, **values: Any) -> None:
        """Add a line to log.jsonl, and its numbers to any dashboard."""
        if rank() == 0:
            append_json(self.out / "log.jsonl", {"step": step} | values)
            numbers = {k: value for k, value in values.items() if isinstance(value, int | float)}
            for writer in self.writers:
                writer(numbers, step)

    # ----------------------------------------------------------------------------------- evaluation

    def scores(
        self, evaluation: Evaluation, rows: Scored, step: int | None, folder: Path
    ) -> tuple[list[Result], dict[str, float]]:
        """Gather and score all ranks' results, print the scores, and write them to `folder`."""
        by_rank = all_gather_object((evaluation.results, evaluation.skipped))
        results = [result for of_rank, _ in by_rank for result in of_rank]
        results.sort(key=lambda result: result.sample.index)
        skipped = [skip for _, of_rank in by_rank for skip in of_rank]
        self.skips.add(skipped, among=0 if results else len(skipped))

        lines = [result.as_record() for result in results]
        scorers, primary = scoring.of_an_evaluation(lines, self.opts)
        metrics = scoring.values_of(scorers, len(lines)) | evaluation.scores
        groups = intervals.Groups(scoring.groups_of(lines))
        if rank() == 0:
            row_scorers = {name: s for name, s in scorers.items() if name not in evaluation.scores}
            cis = intervals.of_scores(row_scorers, groups)
            shown = {name: metrics[name] for name in scoring.worth_showing(metrics, primary)}
            self.show(step, rows, intervals.in_a_line(shown, cis), lines)

            metadata: dict[str, Any] = {
                "step": step,
                "rows": len(results),
                "on": rows.name,
                "primary": primary,
            }
            metadata["skipped"] = len({skip[:2] for skip in self.skips.all})
            metadata["notes"] = rows.notes_with(self.skips.all)
            metadata["decoding"] = {name: getattr(self.opts, name) for name in summary.DECODING}
            metadata |= thresholds.of_records(lines, primary)
            write_json(folder / "predictions.jsonl", *lines)
            write_json(folder / "metrics.json", metrics | metadata | cis)
        return results, metrics

    def validation(self, evaluation: Evaluation, rows: Scored, step: int) -> None:
        """Call `scores` for a run's validation set, and also add the result to the log."""
        _, self.history[step] = self.scores(evaluation, rows, step, self.out)
        for name in ("predictions.jsonl", "metrics.json") if step == rank() == 0 else ():
            copy_file(self.out / name, self.out / summary.BEFORE / name)
        self.write(step, **{f"val_{name}": value for name, value in self.history[step].items()})
        self.resume_timing()

    def validation_loss(self, evaluation: Evaluation, step: int) -> None:
        """Log a validation loss between two full evaluations. --best ignores it."""
        results = [result for part in all_gather_object(evaluation.results) for result in part]
        if results:
            results.sort(key=lambda result: result.sample.index)
            scores = scoring.summarise(results, self.opts.but(max_new_tokens=0)) | evaluation.scores
            print0(f"validation loss at step {step}: {scores['loss']:.3f} ({len(results)} rows)")
            self.write(step, val_loss=scores["loss"], curve_rows=len(results))
        self.resume_timing()

    def resume_timing(self) -> None:
        """Restart the timer after other work, so that throughput measures only training steps."""
        self.mark = time.perf_counter(), self.totals.copy()
        self.bar.resume()

    def show(self, step: int | None, rows: Scored, scores: str, lines: list[Any]) -> None:
        when = "" if step is None else f" at step {step}"
        print0(f"{len(lines)} rows evaluated{when}: {scores} ({rows.name})")
        if not self.opts.max_new_tokens:
            return
        distinct = list(
            {repr(scoring.media_of(line) or line["row"]): line for line in lines}.values()
        )
        for line in distinct[:: math.ceil(len(distinct) / 3)]:
            prompt, prediction = line["prompt"][-80:], line["prediction"][:120]
            print0(f"  {prompt!r} -> {prediction!r}, reference {line['reference'][:120]!r}")
        if cut := sum(bool(line.get("truncated")) for line in lines):
            print0(f"  {cut} answers were cut short by --max-new-tokens {self.opts.max_new_tokens}")

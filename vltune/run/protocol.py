"""`Run`: the run folder, the batches, and the bookkeeping that a script's loop calls."""

import math
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vltune.data import loader, splits
from vltune.data.samples import Sample
from vltune.errors import fail
from vltune.files import read_optional, write_json
from vltune.model import added, cache_key, devices, feature_cache, sharding
from vltune.model.prompting import Prompter
from vltune.options import Options
from vltune.progress import Bar, clock
from vltune.ranks import all_gather_object, all_reduce_ints, print0, rank, world_size
from vltune.run import checkpoints, forecast, runs, summary
from vltune.run.preparing import rows_per_step, steps_for
from vltune.run.runlog import RunLog
from vltune.run.stopping import StopSignal
from vltune.run.validation import Data
from vltune.scores.metrics import lower_is_better
from vltune.scores.scoring import Evaluation
from vltune.tree import packing
from vltune.tree.packing import Batch, Picture

JUDGED_AFTER = 3  # steps with images, by which every trainable weight must have had a gradient
WORTH_A_FORECAST = 20  # a run with fewer steps left gets no initial time estimate
CURVE_POINTS = 4  # validation losses between the two evaluations of a short run
CURVE_COST = 0.08  # the fraction of the run's compute that those may take
FEWEST_CURVE_ROWS = 8
EVALUATING = "checkpoint/evaluating.json"  # records the step of the last evaluation started

Evaluate = Callable[[Any, Any, list[Sample]], Evaluation]  # a script's: (model, prompter, samples)
Prepare = Callable[..., Batch]  # has the signature of `Prompter.batch`


def uncached_pictures(prompter: Prompter, samples: list[Sample]) -> list[Picture]:
    """Return the images with no cached features. Bad rows are reported later, in training."""
    rows, _ = packing.encode_rows(samples, prompter.row)
    return [picture for row in rows for picture in row.pictures if picture.features is None]


class Run:
    """One training run, at step 0 or, with --resume, at its last checkpoint. See api.py."""

    def __init__(
        self,
        opts: Options,
        data: Data,
        model: Any,
        prompter: Prompter,
        optimizer: Any,
        scaler: Any,
        evaluate: Evaluate,
    ) -> None:
        opts.is_frozen = True
        self.opts = opts
        self.out = Path(opts.out)
        self.data = data
        self.model = model
        self.prompter = prompter
        self.evaluate_samples = partial(evaluate, model)

        rows = rows_per_step(opts)
        config = runs.record(opts, **data.identity)
        self.saver = checkpoints.Saver(prompter, model.trainable, optimizer, scaler)
        self.step = self.first_step = self.saver.resume()  # the number of steps that are done
        self.steps = steps_for(opts, len(data.train))
        epochs = self.steps / math.ceil(len(data.train) / rows)
        print0(forecast.describe(opts, model.trainable, self.steps, rows, epochs))

        self.logger = RunLog(opts, data.skips)
        self.logger.start(config, self.step, self.steps, len(data.train))
        runs.list_images(self.out, data.trained_on, data.held_out)
        self.stop = StopSignal()
        self.logger.callback(self.stop.restore_handlers)
        self.forecast = forecast.Forecast(opts)
        self.gradient_check = UnusedParameterCheck(model, data.train)

        self.batch = Batch([], [], [], [], {})
        self.batch_step = self.step - 1
        self.bad_steps = 0
        self.evaluates = False  # whether the script calls `evaluate` at all
        self.evaluation_seconds = 0.0
        self.val_loss_every, self.curve_samples = self.plan_curve()

        # A checkpoint must record the right step, wherever in its loop a script saves.
        optimizer.register_step_post_hook(lambda *_: self.count_step())

    # -------------------------------------------------------------------------------- feature cache

    def cache_features(self, reads_twice: bool = False) -> None:
        """Cache the vision encoder's features for the images that the run reads more than once.

        `reads_twice` says that the loop reads each row's images twice, even in a single epoch.
        """
        opts, train, cache = self.opts, self.data.train, self.model.cache
        wanted = None
        if self.steps * rows_per_step(opts) <= len(train) and not reads_twice:
            wanted = feature_cache.read_twice(train, self.data.val.samples)
        cache.leave_free(2 * checkpoints.save_size(self.model.trainable, opts))
        cache_key.open_cache(self.model, self.prompter, wanted)

        with self.stop.at_once(self.step):
            samples = self.samples_to_cache()
            later_seconds = self.forecast_training(samples)
            samples = list({sample.media: sample for sample in samples}.values())
            self.encode_images(samples[rank() :: world_size()], later_seconds)
        feature_cache.flush()
        all_gather_object(None)  # a barrier, as each rank reads what the others have written
        self.logger.resume_timing()

    def samples_to_cache(self) -> list[Sample]:
        """Return the samples to cache, from the validation set and the remaining steps."""
        opts, train = self.opts, self.data.train
        if self.model.cache.folder is None or self.step == self.steps:
            return []
        rows = rows_per_step(opts)
        stop = min(self.steps, self.step + 2 * math.ceil(len(train) / rows))  # covers every row
        order = list(loader.step_order(train, opts, rows, range(self.step, stop)))
        indices = {index for steps in all_gather_object(order) for step in steps for index in step}
        samples = [*self.data.val.samples, *(train[index] for index in sorted(indices))]
        return list(filter(self.model.cache.wants, samples))

    def encode_images(self, samples: list[Sample], later_seconds: float) -> None:
        opts = self.opts
        size = 1 if opts.device == "cpu" else 8
        chunks = [list(range(len(samples))[i : i + size]) for i in range(0, len(samples), size)]
        prepare = partial(uncached_pictures, self.prompter)
        with Bar("encoding image", len(samples)) as bar:
            for pictures in loader.load(samples, chunks, prepare, opts):
                if self.model.cache.is_full:
                    break
                if not pictures:
                    bar.skip(size)
                    continue
                with devices.inference(opts):
                    self.model.image_features(pictures)
                bar.update(size)
                if bar.worked > 20:
                    self.forecast.update(bar.seconds_left + later_seconds, self.steps - self.step)
        self.forecast.update(later_seconds, self.steps - self.step)

    def forecast_training(self, cached: list[Sample]) -> float:
        """Estimate the seconds of training and evaluation by timing a forward pass on a few rows.

        Caching and the baseline can be slow, so a run of hours should warn before they start.
        """
        opts, train, val = self.opts, self.data.train, self.data.val.samples
        samples, steps = cached or val, self.steps - self.step
        is_comparable = opts.objective == "supervised" and not opts.fast
        if not (samples and is_comparable and steps >= WORTH_A_FORECAST):
            return 0.0

        forward = partial(self.evaluate_samples, self.prompter.but(max_new_tokens=0, labels=[]))
        row = forecast.time_rows(samples, opts, self.model.cache, forward)
        uncached = 1 - sum(map(self.model.cache.wants, train)) / len(train)

        # Including generation, evaluating a row costs about as much as training on it.
        rows = steps * rows_per_step(opts) + (self.evaluations_left() + 1) * len(val)
        return forecast.training_seconds(opts, row, rows, uncached)

    # ---------------------------------------------------------------------------------------- steps

    def batches(self, prepare: Prepare | None = None) -> Iterator[tuple[int, Batch]]:
        """Yield each remaining step, counted from 0, and this rank's batch for it."""
        prepare = prepare or self.prompter.batch
        steps = range(self.step, self.step if self.out_of_patience() else self.steps)
        for step, batch in zip(steps, self.prepared(prepare, steps), strict=True):
            self.batch_step, self.batch = step, batch
            if not self.model.training:
                self.model.train()
            yield step, sharding.even_out(batch, prepare) if self.opts.shard else batch
            self.count_step()

            # In fp16, the gradient scaler takes some steps to find its scale.
            bad = self.bad_steps
            if bad == (20 if self.opts.dtype == "fp16" else 5):
                fail(f"{bad} steps in a row were not finite; lower --lr, or try bf16 or fp32")

    def prepared(self, prepare: Prepare, steps: range) -> Iterator[Batch]:
        rows = rows_per_step(self.opts)
        return loader.train_batches(self.data.train, prepare, self.opts, rows, steps)

    def first_epoch(self, prepare: Prepare) -> Iterator[Batch]:
        """Yield the batches of the first epoch, which hold each row that the run trains on once."""
        steps = math.ceil(len(self.data.train) / rows_per_step(self.opts))
        return self.prepared(prepare, range(min(self.steps, steps)))

    def computed_once(self, name: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Call `compute` before the first step and save its result, which --resume reloads."""
        file = self.out / f"checkpoint/{name}.pt"
        if self.step:
            from vltune.run import resuming

            return resuming.read_state(file, self.opts.out)
        with self.stop.at_once(0):
            state = compute()
        if rank() == 0:
            checkpoints.write_state(file, state)
        return state

    def count_step(self) -> None:
        self.step = self.batch_step + 1

    def log(self, step: int, lr: float, grad_norm: float, **means: Any) -> None:
        """Log a step's metrics, and count consecutive steps with a non-finite loss or gradient."""
        self.count_step()
        self.bad_steps = 0 if math.isfinite(means["loss"] + grad_norm) else self.bad_steps + 1
        if self.bad_steps:
            print0(f"step {step + 1} skipped: its loss or gradient is not finite")
        if all_reduce_ints(len(self.batch.rows)) == [0]:
            means = dict.fromkeys(means)  # no rank had a usable row

        self.gradient_check.note(self.batch, is_last=self.step == self.steps)
        self.logger.note(self.batch)
        self.logger.step(step + 1, **means, lr=lr, grad_norm=grad_norm)
        if self.logger.bar.worked > 20:
            evaluating = self.evaluations_left() * self.evaluation_seconds
            self.forecast.update(self.logger.bar.seconds_left + evaluating, self.steps - self.step)

    def is_due(self, period: int) -> bool:
        """True after every `period` steps, if that is above 0, and after the last step."""
        return self.step == self.steps or (period > 0 and self.step % period == 0)

    def save(self) -> None:
        self.saver.save(self.step)
        self.logger.add_up()

    def should_stop(self) -> bool:
        """Whether any rank got Ctrl-C or SIGTERM, or --patience has run out (early stopping)."""
        return self.stop.requested() or self.out_of_patience()

    # ----------------------------------------------------------------------------------- evaluation

    def evaluate(self, loss_only: bool = False) -> None:
        """Score the validation set, log the scores, and keep the weights if they are the best."""
        self.evaluates = True
        if loss_only:
            self.add_to_curve()
            return
        if self.step == self.first_step and self.step > 0:
            # On --resume, skip the baseline and only repeat an evaluation that was interrupted.
            was_evaluating = read_optional(self.out / EVALUATING).get("step") == self.step
            if not (was_evaluating or self.is_due(self.opts.eval_every)):
                if self.is_due(self.val_loss_every):
                    self.add_to_curve()
                return
        self.validate()

    def validate(self) -> None:
        val = self.data.val
        if not val.samples or self.step in self.logger.history:
            return
        if rank() == 0 and self.step:
            write_json(self.out / EVALUATING, {"step": self.step})

        self.save()  # first, so that Ctrl-C need not wait for the evaluation
        began = clock()
        with self.stop.at_once(self.step):
            self.logger.validation(self.evaluation_of(val.samples), val, self.step)
        self.evaluation_seconds = clock() - began
        if self.opts.best and self.best_step() == self.step:
            self.saver.save_as_best(self.step)

    def plan_curve(self) -> tuple[int, list[Sample]]:
        """For a short run, return the period and the rows of the extra validation losses."""
        opts, val = self.opts, self.data.val.samples
        is_wanted = "eval_every" not in opts.given and not opts.trains_on_its_answers
        if not (is_wanted and 2 * CURVE_POINTS <= self.steps < 2 * opts.eval_every):
            return 0, []

        # In forward passes per row: 1 here, at least 2 in a step, and about 2 in a full evaluation.
        passes = 2 * self.steps * rows_per_step(opts) + (6 if opts.max_new_tokens else 3) * len(val)
        size = int(CURVE_COST * passes / CURVE_POINTS)
        if size < min(len(val), FEWEST_CURVE_ROWS) or not val:
            return 0, []
        period = math.ceil(self.steps / (CURVE_POINTS + 1))
        return period, splits.fixed_sample(val, size, opts.seed)

    def add_to_curve(self) -> None:
        if self.curve_samples and self.step not in (*self.logger.history, self.steps):
            prompter = self.prompter.but(max_new_tokens=0, labels=[])
            evaluation = self.evaluate_samples(prompter, self.curve_samples)
            self.logger.validation_loss(evaluation, self.step)

    def evaluation_of(self, samples: list[Sample]) -> Evaluation:
        """Return each row's loss and answer and, for classification, its class probabilities."""
        evaluation = self.evaluate_samples(self.prompter, samples)
        if self.opts.classes:
            ranking = self.prompter.but(labels=list(self.opts.classes))
            results = self.evaluate_samples(ranking, samples).results
            ranked = {result.sample.index: result.prediction for result in results}
            for result in evaluation.results:
                if result.sample.index in ranked:
                    result.prediction.probabilities = ranked[result.sample.index].probabilities
        return evaluation

    def evaluations_left(self) -> int:
        """Count the remaining periodic evaluations, the final one and the shuffled control."""
        every = self.opts.eval_every
        return 2 + (
            (self.steps - self.step - 1) // every if every and self.step < self.steps else 0
        )

    def costs(self) -> dict[int, float]:
        """Return the --best metric (or the loss or reward) by step, signed so lower is better."""
        name = self.opts.best or ("reward" if "reward" in self.opts.own_scores else "loss")
        sign = 1 if lower_is_better(name) else -1
        costs = {}
        for step, metrics in self.logger.history.items():
            if name not in metrics:
                fail(f"--best {name} is not among this run's scores: {', '.join(metrics)}")
            if metrics[name] is not None and math.isfinite(metrics[name]):
                costs[step] = sign * metrics[name]
        return costs

    def best_step(self) -> int | None:
        """Return the first step with the best score, including those logged before a --resume."""
        costs = self.costs()
        return min(costs, key=costs.__getitem__, default=None)

    def out_of_patience(self) -> bool:
        if self.opts.patience is None:
            return False
        best = self.best_step() or 0
        return sum(step > best for step in self.logger.history) >= self.opts.patience

    # -------------------------------------------------------------------------------------- the end

    def report(self) -> None:
        """Evaluate the final weights, also on shuffled images, and print the verdict."""
        self.save()
        if self.stop.requested():
            self.stop.leave(self.step, self.stop.number or signal.SIGTERM)

        control = self.data.control
        if self.evaluates:
            self.validate()
        if self.evaluates and control.samples:
            with self.stop.at_once(self.step):
                # Do not list a row as skipped because of an image that was swapped in.
                evaluation = self.evaluation_of(control.samples)._replace(skipped=[])
                self.logger.scores(evaluation, control, self.step, self.out / summary.CONTROL)
        self.stop.release(self.step)
        self.require_usable_weights()

        self.logger.close()
        if self.out_of_patience():
            print0(f"stopped early: {self.opts.patience} evaluations without an improvement")
        print0(f"trained to step {self.step}; use the weights with --init {self.out}")
        if rank() == 0 and not self.data.is_one_task:
            commands = summary.next_commands(self.opts, *self.verdict())
            print0("\nNext:\n  " + "\n  ".join(commands))

    def require_usable_weights(self) -> None:
        weights = [weight for weight in self.model.trainable.weights.values() if weight.numel()]
        largest = [weight.detach().abs().max() for weight in weights]
        has_exploded = bool(largest) and not torch.stack(largest).max() < 1e6
        last_loss = self.logger.history.get(self.step, {}).get("loss", 0)
        if any(all_gather_object(has_exploded)) or not math.isfinite(last_loss):
            fail(f"training diverged, and the weights in {self.out} are unusable; lower --lr")

    def verdict(self) -> tuple[Path, bool]:
        """Print the scores and the verdict. Return the best weights, and whether to export them."""
        if self.step not in self.logger.history:
            print0("Nothing was validated, so it is unknown if this worked; see --val-fraction.")
            return self.out, True

        folders, best = [self.out], self.best_step()
        if self.opts.best and best:
            folders.append(self.out / "best")
        skipped = {(skip.file, skip.row) for skip in self.data.skips.all}
        trained = [row for row in self.data.train if (row.file, row.row) not in skipped]
        for folder in folders:
            summary.add_comparisons(self.out, folder, trained)

        weights = folders[0] if best == self.step else folders[-1]
        summary.show(self.out)
        if weights != self.out:
            print0(f"\nStep {best} had the best {self.opts.best}, and is kept in {weights}.")
            summary.show(weights)
        sentences, is_useful = summary.verdict(summary.read_metrics(weights))
        print0(f"\n{sentences}")
        return weights, is_useful


class UnusedParameterCheck:
    """Stops a run in which a trainable parameter never gets a gradient."""

    def __init__(self, model: Any, rows: Sequence[Sample]) -> None:
        self.is_added = partial(added.is_added, model)
        self.has_images = any(sample.media for sample in rows)
        self.steps = 0  # steps in which every parameter should have had a gradient
        self.hooks = {}
        self.reached: set[str] = set()
        for name, weight in model.trainable.weights.items():
            if weight.requires_grad:
                note = partial(lambda name, _weight: self.reached.add(name), name)
                unsharded = getattr(weight, "whole", weight)
                self.hooks[name] = unsharded.register_post_accumulate_grad_hook(note)

    def note(self, batch: Batch, is_last: bool) -> None:
        if not self.hooks:
            return
        is_informative = any(row.pictures or not self.has_images for row in batch.rows)
        by_rank = all_gather_object((self.reached, is_informative))
        reached = set().union(*(names for names, _ in by_rank))
        self.steps += bool(reached) and any(informative for _, informative in by_rank)

        unused = sorted(self.hooks.keys() - reached)
        if unused and not (self.steps == JUDGED_AFTER or (is_last and self.steps)):
            return
        for hook in self.hooks.values():
            hook.remove()
        self.hooks = {}
        if not unused:
            return
        message = f"{len(unused)} trainable tensors get no gradient: {', '.join(unused[:3])}"
        if all(map(self.is_added, unused)):
            print0(f"so far, {message}. This is expected only if few rows have labels for them")
        elif self.has_images:
            fix = "Freeze them, or have the loss use them; cached features have no gradients"
            fail(f"{message}.\n{fix}")
        else:
            print0(f"{message}. No row has an image")

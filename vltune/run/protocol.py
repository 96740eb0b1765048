"""The order of resuming, saving, evaluating and stopping. A loop asks a Run, which runs no step."""

import copy
import math
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vltune.data import loader
from vltune.data.samples import Sample
from vltune.errors import fail
from vltune.files import atomic
from vltune.model import devices, feature_cache, sharding
from vltune.model.prompting import Prompter
from vltune.model.tuning import TrainableState
from vltune.options import Options
from vltune.progress import Bar
from vltune.ranks import all_gather_object, all_reduce_ints, print0, rank, world_size
from vltune.run import checkpoints, conclusion, forecast, runs, summary
from vltune.run.runlog import RunLog
from vltune.run.stopping import StopSignal
from vltune.run.validation import Data
from vltune.scores import scoring
from vltune.scores.scoring import Evaluation
from vltune.tree import packing
from vltune.tree.packing import Batch, Picture

JUDGED_AFTER = 3  # steps with images. By then every weight that trains must have had a gradient

Evaluate = Callable[[list[Sample]], Evaluation]


def pictures_of(prompter: Prompter, samples: list[Sample]) -> list[Picture]:
    """Those that the cache lacks. A bad row is left for its step to report."""
    rows, _ = packing.encode_rows(samples, prompter.row)
    return [picture for row in rows for picture in row.pictures if picture.features is None]


def rows_per_step(opts: Options) -> int:
    return (opts.batch_size or 1) * opts.grad_accum * world_size()


def steps_for(opts: Options, rows: int) -> int:
    return opts.max_steps or (opts.epochs or 1) * math.ceil(rows / rows_per_step(opts))


class Run:
    """One training run. Making it checks that --resume goes on with the same one."""

    reads_images_twice = False  # in a step or before it, so that all are worth caching
    is_one_of_several = False  # then it ends without a verdict

    def __init__(self, script: Any, prompter: Prompter, data: Data, log: RunLog) -> None:
        self.script = script
        self.opts = opts = prompter.opts
        self.prompter = prompter
        self.data = data
        self.log = log
        self.out = Path(opts.out)
        self.step = 0
        self.steps = steps_for(opts, len(data.train))
        self.config = runs.begin(opts, data.train, rows_per_step(opts), data.val.samples)
        self.has_probes = bool(opts.image)  # InternVL evaluates them, with or without rows
        self.bad_steps = 0

    def batches(
        self, model: Any, optimizer: Any, scaler: Any, evaluate: Evaluate | None = None
    ) -> Iterator[tuple[int, Batch]]:
        """The three parts of a run, for a loop that has nothing to do between them."""
        self.open_cache(model)
        self.start(optimizer, scaler)
        return self.steps_left(self.prompter.batch, evaluate or partial(self.evaluate, model))

    def evaluate(self, model: Any, samples: list[Sample]) -> Evaluation:
        """Each row's loss and answer, and on classes how likely each one is."""
        evaluation = model.evaluate(self.prompter, samples)
        if self.opts.classes:
            ranking = copy.copy(self.prompter)
            ranking.opts = self.opts.but(labels=list(self.opts.classes))
            ranked = {own.sample.index: own for own in model.evaluate(ranking, samples).results}
            for result in evaluation.results:
                if own := ranked.get(result.sample.index):
                    result.prediction.probabilities = own.prediction.probabilities
        return evaluation

    def open_cache(self, model: Any) -> None:
        """Tell the feature cache which images are read twice, and how much room the saves need."""
        self.model = self.script.joined(model, self.prompter)
        self.trainable: TrainableState = model.trainable
        rows = self.steps * rows_per_step(self.opts)
        if self.reads_images_twice:
            rows += len(self.data.train)
        reserve = 2 * checkpoints.save_size(self.trainable, self.opts)
        self.prompter.cache.plan(self.data.train, self.data.val.samples, rows, reserve)
        model.open_cache(self.prompter)

    def start(self, optimizer: Any, scaler: Any) -> None:
        """Start at step 0, or with --resume where the last save left off."""
        self.saver = checkpoints.Saver(self.prompter, self.trainable, optimizer, scaler)
        self.step = self.saver.resume()
        self.watch = UnusedParameterCheck(self.trainable, self.data.train)
        self.announce()
        self.fill_cache()

        self.log.start(self.config, self.step, self.steps, len(self.data.train))
        self.list_images()
        self.stop = StopSignal()
        self.log.callback(self.stop.restore_handlers)

    def list_images(self) -> None:
        """So that later scores can say which of their images were trained on."""
        if rank() == 0:
            with atomic(self.out / runs.TRAINED_ON) as file:
                file.write("\n".join(sorted(self.data.trained_on)).encode())

    def announce(self) -> None:
        """Say what the run does, and if that will take hours."""
        opts, train = self.opts, self.data.train
        rows = rows_per_step(opts)
        epochs = self.steps / math.ceil(len(train) / rows)
        print0(forecast.describe(opts, self.trainable, self.steps, rows, epochs))

        left = self.steps - self.step
        evaluations = 3 + (left // opts.eval_every if opts.eval_every else 0)
        self.forecast = forecast.Forecast(opts, left)
        sizes = partial(self.script.Model.sizes, self.prompter)
        val = self.data.val.samples
        self.forecast.count(self.prompter, sizes, train, left * rows, val, evaluations)

    def fill_cache(self) -> None:
        """The tower's first pass, as a phase of its own. So the steps all take about as long."""
        opts, cache, train = self.opts, self.prompter.cache, self.data.train
        if cache.folder is None or self.step == self.steps:
            return

        # The images in the steps that are left, of which two epochs have all.
        rows = rows_per_step(opts)
        stop = min(self.steps, self.step + 2 * math.ceil(len(train) / rows))
        order = loader.step_order(train, opts, rows, range(self.step, stop))
        places = sorted(
            {place for step in all_gather_object(list(order)) for own in step for place in own}
        )
        samples = [*self.data.val.samples, *(train[place] for place in places)]
        by_media = {sample.media: sample for sample in samples if cache.wants(sample)}
        samples = list(by_media.values())[rank() :: world_size()]

        size = 1 if opts.device == "cpu" else 8
        parts = torch.arange(len(samples)).split(size) if samples else []
        prepare = partial(pictures_of, self.prompter)
        with Bar("encoding image", len(samples)) as bar:
            for pictures in loader.load(samples, [own.tolist() for own in parts], prepare, opts):
                if cache.is_full:
                    break
                if not pictures:
                    bar.skip(size)
                    continue
                with devices.inference(opts):
                    self.model.image_features(pictures)
                bar.update(size)
        feature_cache.flush()
        all_gather_object(None)  # each rank reads what the others have written

    def steps_left(
        self, prepare: Callable[..., Batch], evaluate: Evaluate
    ) -> Iterator[tuple[int, Batch]]:
        """Each step, counted from 0, with this rank's batch. Between them it evaluates."""
        opts = self.opts
        self.validate(evaluate)
        left = range(self.step, self.step if self.is_over() else self.steps)
        for batch in self.prepared(prepare, left):
            if not self.model.training:
                self.model.train()
            yield self.step, sharding.even_out(batch, prepare) if opts.shard else batch
            self.validate(evaluate)
            if self.is_over():
                break
        self.finish()

    def prepared(self, prepare: Callable[..., Batch], steps: range) -> Iterator[Batch]:
        """This rank's batch in each of some steps."""
        rows = rows_per_step(self.opts)
        return loader.train_batches(self.data.train, prepare, self.opts, rows, steps)

    def first_epoch(self, prepare: Callable[..., Batch]) -> Iterator[Batch]:
        """Each row that the run trains on, once."""
        steps = math.ceil(len(self.data.train) / rows_per_step(self.opts))
        return self.prepared(prepare, range(min(self.steps, steps)))

    def kept(self, name: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Something that is computed before the first step, and read again on --resume."""
        file = self.out / f"checkpoint/{name}.pt"
        if self.step:
            return checkpoints.read_state(file, self.opts.out)
        with self.stop.at_once(0):
            state = compute()
        if rank() == 0:
            checkpoints.write_state(file, state)
        return state

    def end_step(self, batch: Batch, lr: float, grad_norm: float, **means: Any) -> None:
        """Log a step, and save if it is time. After Ctrl-C or SIGTERM this ends the program."""
        self.step += 1
        self.bad_steps = 0 if math.isfinite(means["loss"] + grad_norm) else self.bad_steps + 1
        if self.bad_steps:
            print0(f"step {self.step} skipped: its loss or gradient is not finite")
        if all_reduce_ints(len(batch.rows)) == [0]:
            means = dict.fromkeys(means)  # no rank had a usable row

        self.watch.note(batch, is_last=self.step == self.steps)
        self.log.note(batch)
        self.log.step(self.step, **means, lr=lr, grad_norm=grad_norm)
        if self.log.bar.worked > 20:  # by then the first steps' start-up counts for little
            self.forecast.warn(self.log.bar.seconds_left, self.steps - self.step)

        is_stopped = self.stop.requested()
        if is_stopped or self.step == self.steps or self.is_due(self.opts.save_every):
            self.save()
        if is_stopped:
            self.stop.leave(self.step, self.stop.number or signal.SIGTERM)

        bad = self.bad_steps
        if bad == (20 if self.opts.dtype == "fp16" else 5):  # fp16 takes some to find its scale
            fail(f"{bad} steps in a row were not finite; lower --lr, or try bf16 or fp32")

    def save(self) -> None:
        self.saver.save(self.step)
        self.log.add_up()

    def is_due(self, period: int) -> bool:
        return period > 0 and self.step % period == 0

    def is_over(self) -> bool:
        return self.step >= self.steps or self.out_of_patience()

    # ----------------------------------------------------------------------------------- evaluation

    def validate(self, evaluate: Evaluate) -> None:
        """Evaluate if it is time, and after the last step with shuffled images too."""
        val, control = self.data.val, self.data.control
        is_due = self.step in (0, self.steps) or self.is_due(self.opts.eval_every)
        if not (is_due and (val.samples or self.has_probes)):
            return

        self.save()  # first, so that Ctrl-C need not wait for the evaluation
        with self.stop.at_once(self.step):
            evaluation = evaluate(val.samples)
            if val.samples:
                self.log.validation(evaluation, val, self.step)
        if self.opts.best and self.best_step() == self.step:
            self.saver.save_as_best(self.step)

        if self.is_over() and control.samples:
            with self.stop.at_once(self.step):
                # A borrowed image is not its row's fault.
                evaluation = evaluate(control.samples)._replace(skipped=[])
                self.log.scores(evaluation, control, self.step, self.out / summary.CONTROL)

    def costs(self) -> dict[int, float]:
        """At each evaluated step, the score that --best names or else the loss. Lower is better."""
        name = self.opts.best or ("reward" if "reward" in self.opts.own_scores else "loss")
        sign = 1 if scoring.lower_is_better(name) else -1
        costs = {}
        for step, metrics in self.log.history.items():
            if name not in metrics:
                fail(f"--best {name} is not among this run's scores: {', '.join(metrics)}")
            if metrics[name] is not None and math.isfinite(metrics[name]):
                costs[step] = sign * metrics[name]
        return costs

    def best_step(self) -> int | None:
        """The first evaluated step with the best score. The log has them, also on --resume."""
        costs = self.costs()
        return min(costs, key=costs.__getitem__, default=None)

    def out_of_patience(self) -> bool:
        if self.opts.patience is None:
            return False
        best = self.best_step() or 0
        return sum(step > best for step in self.log.history) >= self.opts.patience

    # -------------------------------------------------------------------------------------- the end

    def finish(self) -> None:
        """Say what came of the run, unless its weights are of no use."""
        self.stop.release(self.step)
        largest = [
            own.detach().abs().max() for own in self.trainable.weights.values() if own.numel()
        ]
        has_exploded = bool(largest) and not torch.stack(largest).max() < 1e6
        last_loss = self.log.history.get(self.step, {}).get("loss", 0)
        if any(all_gather_object(has_exploded)) or not math.isfinite(last_loss):
            fail(f"training diverged, and the weights in {self.out} are of no use; lower --lr")

        self.log.bar.close()
        if self.out_of_patience():
            print0(f"stopped early: {self.opts.patience} evaluations in a row brought no gain")
        print0(f"trained for {self.step} steps; use the weights with --init {self.out}")
        if rank() == 0 and not self.is_one_of_several:
            commands = summary.next_commands(self.opts, self.script.program(), *self.verdict())
            print0("\nNext:\n  " + "\n  ".join(commands))

    def verdict(self) -> tuple[Path, bool]:
        """Show the scores, and say what they mean. Returns the weights, and if they are of use."""
        found = summary.read_summary(self.out) if self.log.history else None
        if not found:
            print0("Nothing was validated, so it is unknown if this worked; see --val-fraction.")
            return self.out, True
        summary.show(found)

        costs, best = self.costs(), self.best_step()
        weights, step = self.out, self.step
        if self.opts.best and best and best != step:
            weights, step = self.out / "best", best
            print0(f"Step {best} had the best {self.opts.best}. This is about it, in {weights}:")

        has_gained = conclusion.is_gain("loss", costs.get(step, math.inf), costs.get(0, 1e9))
        sentences, is_of_use = conclusion.conclude(self.opts, weights, self.data.train, has_gained)
        if best and conclusion.is_gain("loss", costs[best], costs.get(step, 1e9)):
            sentences.append(f"Step {best} scored better than the last; --best keeps such weights.")
        print0("\n" + " ".join(sentences))
        return weights, is_of_use


class UnusedParameterCheck:
    """Stops a run in which a weight is counted as trainable, and no loss depends on it."""

    def __init__(self, trainable: TrainableState, rows: Sequence[Sample]) -> None:
        self.has_images = any(sample.media for sample in rows)
        self.steps = 0  # those in which every weight should have had a gradient
        self.hooks = {}
        self.reached: set[str] = set()
        for name, weight in trainable.weights.items():
            if weight.requires_grad:
                note = partial(lambda name, _weight: self.reached.add(name), name)
                whole = getattr(weight, "whole", weight)
                self.hooks[name] = whole.register_post_accumulate_grad_hook(note)

    def note(self, batch: Batch, is_last: bool) -> None:
        if not self.hooks:
            return
        is_telling = any(row.pictures or not self.has_images for row in batch.rows)
        by_rank = all_gather_object((self.reached, is_telling))
        reached = set().union(*(names for names, _ in by_rank))
        self.steps += bool(reached) and any(telling for _, telling in by_rank)

        idle = sorted(self.hooks.keys() - reached)
        if idle and not (self.steps == JUDGED_AFTER or (is_last and self.steps)):
            return
        for hook in self.hooks.values():
            hook.remove()
        self.hooks = {}
        if not idle:
            return
        named = f"{len(idle)} trainable tensors get no gradient: {', '.join(idle[:3])}"
        if self.has_images:
            fail(
                f"{named}.\nFreeze them, or have the loss use them; a cached tower has no gradients"
            )
        print0(f"{named}. No row has an image")

"""The order of resuming, saving, evaluating and stopping. A loop asks a Run, which runs no step."""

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
from vltune.model.memory import Sizes
from vltune.model.prompting import Prompter
from vltune.model.tuning import Tuned
from vltune.options import Options
from vltune.progress import Bar
from vltune.ranks import gather, rank, say, world_size
from vltune.run import checkpoints, forecast, runs, summary
from vltune.run.runlog import RunLog
from vltune.run.stopping import StopSignal
from vltune.run.validation import Data
from vltune.scores import scoring
from vltune.scores.scoring import Evaluation
from vltune.tree import packing
from vltune.tree.packing import Batch, Picture

JUDGED_AFTER = 3  # steps with images. By then every weight that trains must have had a gradient

Tower = Callable[[list[Picture]], object]  # a script's `image_features`, which caches them


def pictures_of(prompter: Prompter, samples: list[Sample]) -> list[Picture]:
    """Those that the cache lacks. A bad row is left for its step to report."""
    rows, _ = packing.encode_rows(samples, prompter.row)
    return [picture for row in rows for picture in row.pictures if picture.features is None]


def rows_per_step(opts: Options) -> int:
    return opts.batch_size * opts.grad_accum * world_size()


def steps_for(opts: Options, rows: int) -> int:
    return opts.max_steps or (opts.epochs or 1) * math.ceil(rows / rows_per_step(opts))


class Run:
    """One training run. Making it checks that --resume goes on with the same one."""

    def __init__(
        self,
        prompter: Prompter,
        data: Data,
        log: RunLog,
        sizes: Callable[[Any], Sizes],
        program: str = "",
    ) -> None:
        """`program` is how the user starts the script, for the commands that come next."""
        self.opts = opts = prompter.opts
        self.prompter = prompter
        self.data = data
        self.log = log
        self.sizes = sizes
        self.program = program
        self.out = Path(opts.out)
        self.step = 0
        self.steps = steps_for(opts, len(data.train))
        self.config = runs.begin(opts, data.train, rows_per_step(opts), data.val.samples)
        self.has_probes = bool(opts.image)  # InternVL evaluates them, with or without rows

    def plan_cache(self, tuned: Tuned, more_rows: int = 0) -> None:
        """Tell the feature cache which images are read twice, and how much room the saves need."""
        rows = self.steps * rows_per_step(self.opts) + more_rows
        reserve = 2 * checkpoints.save_size(tuned, self.opts)
        self.prompter.cache.plan(self.data.train, self.data.val.samples, rows, reserve)

    def start(self, tuned: Tuned, optimizer: Any, scaler: Any, tower: Tower) -> None:
        """Start at step 0, or with --resume where the last save left off."""
        self.tuned = tuned
        self.saver = checkpoints.Saver(self.prompter, tuned, optimizer, scaler)
        self.step = self.saver.resume()
        self.watch = Watch(tuned, self.data.train, self.opts)
        self.announce()
        self.fill_cache(tower)

        self.log.start(self.config, self.step, self.steps, len(self.data.train))
        if rank() == 0:
            with atomic(self.out / runs.TRAINED_ON) as file:
                file.write("\n".join(sorted(self.data.trained_on)).encode())
        self.stop = StopSignal()
        self.log.callback(self.stop.restore_handlers)

    def announce(self) -> None:
        """Say what the run does, and if that will take hours."""
        opts, train = self.opts, self.data.train
        rows = rows_per_step(opts)
        epochs = self.steps / math.ceil(len(train) / rows)
        say(forecast.describe(opts, self.tuned, self.steps, rows, epochs))

        left = self.steps - self.step
        evaluations = 3 + (left // opts.eval_every if opts.eval_every else 0)
        val_rows = evaluations * len(self.data.val.samples)
        self.forecast = forecast.Forecast(opts, left)
        self.forecast.count(self.prompter, partial(self.sizes, opts), train, left * rows, val_rows)

    def fill_cache(self, tower: Tower) -> None:
        """The tower's first pass, as a phase of its own. So the steps all take about as long."""
        opts, cache, train = self.opts, self.prompter.cache, self.data.train
        if cache.folder is None or self.step == self.steps:
            return

        # The images in the steps that are left, of which two epochs have all.
        rows = rows_per_step(opts)
        stop = min(self.steps, self.step + 2 * math.ceil(len(train) / rows))
        order = loader.step_order(train, opts, rows, range(self.step, stop))
        places = sorted({place for step in gather(list(order)) for own in step for place in own})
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
                    tower(pictures)
                bar.update(size)
        feature_cache.flush()
        gather(None)  # each rank reads what the others have written

    def batches(self, prepare: Callable[..., Batch]) -> Iterator[tuple[int, Batch]]:
        """Each step that is left, counted from 0, with this rank's share of its rows."""
        opts = self.opts
        left = range(self.step, self.step if self.is_over() else self.steps)
        for batch in loader.train_batches(
            self.data.train, prepare, opts, rows_per_step(opts), left
        ):
            yield self.step, sharding.even_out(batch, prepare) if opts.shard else batch
            if self.is_over():
                return

    def end_step(self, batch: Batch, **values: Any) -> None:
        """Log a step, and save if it is time. After Ctrl-C or SIGTERM this ends the program."""
        self.step += 1
        self.watch.note(batch, is_last=self.step == self.steps)
        self.log.note(batch)
        self.log.step(self.step, **values)
        if self.log.bar.worked > 20:  # by then the first steps' start-up counts for little
            self.forecast.warn(self.log.bar.seconds_left, self.steps - self.step)

        is_stopped = self.stop.requested()
        if is_stopped or self.step == self.steps or self.is_due(self.opts.save_every):
            self.save()
        if is_stopped:
            self.stop.leave(self.step, self.stop.number or signal.SIGTERM)

    def save(self) -> None:
        self.saver.save(self.step)
        self.log.add_up()

    def is_due(self, period: int) -> bool:
        return period > 0 and self.step % period == 0

    def is_over(self) -> bool:
        return self.step >= self.steps or self.out_of_patience()

    # ----------------------------------------------------------------------------------- evaluation

    def to_evaluate(self) -> Iterator[list[Sample]]:
        """The rows to evaluate on now, if any. The loop hands each result to `record`."""
        is_due = self.step in (0, self.steps) or self.is_due(self.opts.eval_every)
        if not (is_due and (self.data.val.samples or self.has_probes)):
            return
        self.save()  # first, so that Ctrl-C need not wait for the evaluation
        self.scored = self.data.val
        with self.stop.at_once(self.step):
            yield self.scored.samples
        if self.opts.best and self.best_step() == self.step:
            self.saver.save_as_best(self.step)

        if self.is_over() and self.data.control.samples:
            self.scored = self.data.control
            with self.stop.at_once(self.step):
                yield self.scored.samples

    def record(self, evaluation: Evaluation) -> None:
        if self.scored is self.data.control:
            evaluation = evaluation._replace(skipped=[])  # a borrowed image is not its row's fault
            self.log.scores(evaluation, self.scored, self.step, self.out / summary.CONTROL)
        elif self.scored.samples:
            self.log.validation(evaluation, self.scored, self.step)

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
        largest = [own.detach().abs().max() for own in self.tuned.weights.values() if own.numel()]
        has_exploded = bool(largest) and not torch.stack(largest).max() < 1e6
        last_loss = self.log.history.get(self.step, {}).get("loss", 0)
        if any(gather(has_exploded)) or not math.isfinite(last_loss):
            fail(f"training diverged, and the weights in {self.out} are of no use; lower --lr")

        self.log.bar.close()
        if self.out_of_patience():
            say(f"stopped early: {self.opts.patience} evaluations in a row brought no gain")
        say(f"trained for {self.step} steps; use the weights with --init {self.out}")
        if rank() == 0 and self.program:
            commands = summary.next_commands(self.opts, self.program, self.verdict())
            say("\nNext:\n  " + "\n  ".join(commands))

    def verdict(self) -> Path:
        """Show the scores, and say what they mean. Returns the weights to go on with."""
        found = summary.read_summary(self.out) if self.log.history else None
        if not found:
            say("Nothing was validated, so it is unknown whether this worked; see --val-fraction.")
            return self.out
        summary.show(found)

        costs, best, name = self.costs(), self.best_step(), self.opts.best
        if best == 0:
            say(f"Nothing was gained: no step scored better on {name or 'validation'} than step 0.")
        elif name and best is not None:
            score = f"{name} was {self.log.history[best][name]:.4f}"
            say(f"the best {score}, at step {best}; use those with --init {self.out / 'best'}")
            return self.out / "best"
        elif best is not None and costs[best] < costs.get(self.step, math.inf):
            say(f"Step {best} scored better than the last; --best keeps such weights.")
        return self.out


class Watch:
    """Stops a run in which a weight is counted as trainable, and no loss depends on it."""

    def __init__(self, tuned: Tuned, rows: Sequence[Sample], opts: Options) -> None:
        self.has_images = any(sample.media for sample in rows)
        self.steps = 0  # those in which every weight should have had a gradient
        self.hooks = {}
        self.reached: set[str] = set()
        for name, weight in tuned.weights.items():
            if weight.requires_grad:
                note = partial(lambda name, _weight: self.reached.add(name), name)
                whole = getattr(weight, "whole", weight)
                self.hooks[name] = whole.register_post_accumulate_grad_hook(note)

        if opts.lora_vision and "vision adapter" not in map(tuned.part_of, self.hooks):
            fail(
                f"the adapter of {opts.init} leaves the tower alone; export it, then --lora-vision"
            )

    def note(self, batch: Batch, is_last: bool) -> None:
        if not self.hooks:
            return
        is_telling = any(row.pictures or not self.has_images for row in batch.rows)
        shares = gather((self.reached, is_telling))
        reached = set().union(*(names for names, _ in shares))
        self.steps += bool(reached) and any(telling for _, telling in shares)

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
        say(f"{named}. No row has an image")

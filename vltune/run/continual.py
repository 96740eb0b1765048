"""--continual: trains on a sequence of tasks, and evaluates all of them after each one."""

import gc
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vltune import files, ranks
from vltune.data.skips import Skips
from vltune.errors import fail
from vltune.model import devices
from vltune.options import Options
from vltune.ranks import print0
from vltune.run import checkpoints, preparing, resuming, runs, weights
from vltune.run.runlog import RunLog
from vltune.run.validation import Data, Scored
from vltune.scores import scoring
from vltune.scores.metrics import lower_is_better


def train_in_turn(
    opts: Any, names: list[str], script: Any, train: Callable[[Any, Data], None]
) -> None:
    """Train each task as an ordinary run in its own folder, from the previous task's weights."""
    out = Path(opts.out)
    data = preparing.read_data(opts, script.Prompter(opts))
    config = runs.record(opts, **data.identity)
    validated = {sample.task for sample in data.val.samples}
    if validated != set(range(len(names))) or len(names) != len(opts.data):
        fail("--continual needs one --val-data with usable rows for each --data, in order")

    rows = []  # the metrics on every task: before training, and after each task
    if opts.resume and (out / runs.STATE).exists():
        rows = resuming.read_state(out / runs.STATE, opts.out)["rows"]
    folders = [str(out / f"task-{task}") for task in range(len(names))]
    starts = [opts.init, *folders]

    for finished in range(len(rows), len(names) + 1):
        if finished:
            task = finished - 1
            samples = [sample for sample in data.train if sample.task == task]
            earlier = [sample for sample in data.train if sample.task < task]
            replayed = min(len(earlier), round(opts.replay * len(samples)))
            samples += random.Random(opts.seed + task).sample(earlier, replayed)
            print0(f"task {task}, {names[task]}: {len(samples)} rows")

            cache_dir = opts.cache_dir or str(out / "cache")
            task_opts = opts.but(init=starts[task], out=folders[task], cache_dir=cache_dir)
            devices.seed_new_weights(opts)
            skips = Skips(Path(task_opts.out))
            identity = preparing.begin(task_opts, samples, preparing.rows_per_step(task_opts))
            task_data = Data(
                samples, Scored(), skips, trained_on=data.trained_on, identity=identity
            )
            train(task_opts, replace(task_data, is_one_task=True))
            data.skips.add(list(skips.all))

        gc.collect()  # free the previous model before loading the next
        steps = sum(weights.trained_step(folder) or 0 for folder in folders[:finished])
        rows.append(score_tasks(opts.but(init=starts[finished]), script, data, steps))
        gc.collect()
        runs.list_images(out, data.trained_on, data.held_out)
        if ranks.rank() == 0:
            record_tasks(out, config, names, rows)
        ranks.all_gather_object(None)
    print_scores(continual_scores(rows), names)


def score_tasks(opts: Options, script: Any, data: Data, step: int) -> list[Any]:
    evaluation = script.evaluate(script.load_model(opts), script.Prompter(opts), data.val.samples)
    results, _ = RunLog(opts, data.skips).scores(evaluation, data.val, step, Path(opts.out))
    metrics = []
    for task, path in enumerate(opts.data):
        task_results = [result for result in results if result.sample.task == task]
        if not task_results:
            fail(f"the task of {path} has no usable validation row; see {data.skips.file}")
        metrics.append(scoring.summarise(task_results, opts))
    return metrics


def continual_scores(rows: list[list[dict[str, float]]]) -> dict[str, Any]:
    """Compute average scores, backward transfer and forgetting from the per-task metrics."""
    scores: dict[str, Any] = {"before": {}, "final_average": {}}
    scores |= {"backward_transfer": {}, "forgetting": {}}
    for name in rows[0][0]:
        if name in ("rouge1", "rouge2"):
            continue
        table = np.array([[metrics[name] for metrics in row] for row in rows])
        after = table[1:]  # after[i, j] is the score on task j after training on task i
        scores[name] = after.tolist()
        scores["before"][name] = table[0].tolist()
        scores["final_average"][name] = table[-1, : len(after) or None].mean()

        # For each earlier task: the change since it was trained, and the drop from its best score.
        gains = -after if lower_is_better(name) else after
        earlier = range(len(after) - 1)
        changes = [after[-1, j] - after[j, j] for j in earlier]
        drops = [gains[j:-1, j].max() - gains[-1, j] for j in earlier]
        scores["backward_transfer"][name] = np.mean(changes or 0)
        scores["forgetting"][name] = np.mean(drops or 0)
    return scores


def print_scores(scores: dict[str, Any], names: list[str]) -> None:
    labels = ["before", *(f"after {name}" for name in names)]
    for metric, before in scores["before"].items():
        print0(f"\n{metric:24}" + "".join(f"{name[:14]:>15}" for name in names))
        for label, row in zip(labels, [before, *scores[metric]], strict=True):
            print0(f"{label[:24]:24}" + "".join(f"{value:15.3f}" for value in row))
        summary = ("final_average", "backward_transfer", "forgetting")
        print0(", ".join(f"{key} {scores[key][metric]:.3f}" for key in summary))


def record_tasks(out: Path, config: dict[str, Any], names: list[str], rows: list[Any]) -> None:
    """Make `out` a run folder with the finished tasks' logs and the last task's weights."""
    folders = [out / f"task-{task}" for task in range(len(rows) - 1)]
    lines: list[dict[str, Any]] = []
    steps = 0
    for task, folder in enumerate(folders):
        for line in files.read_log(folder / "log.jsonl"):
            lines.append(line | {"step": steps + line["step"], "task": task})
        steps = lines[-1]["step"]

    files.write_json(out / "log.jsonl", *lines)
    files.write_json(out / "config.json", config)
    files.write_json(out / "continual.json", {"tasks": names} | continual_scores(rows))
    if folders:
        copy_weights(folders[-1] / "weights", out / "weights")
    checkpoints.write_state(out / runs.STATE, {"rows": rows})


def copy_weights(source: Path, target: Path) -> None:
    for file in sorted(source.glob("[!.]*")):
        files.copy_file(file, target / file.name)
    for file in target.glob("[!.]*"):
        if not (source / file.name).exists():
            file.unlink()

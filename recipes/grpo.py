"""Group relative policy optimization (GRPO): sample several answers, and learn from their rewards.

python recipes/grpo.py qwen2vl --data train.jsonl --reward exact_match
python recipes/grpo.py qwen2vl --data boxes.jsonl --reward iou --init runs/qwen2vl
torchrun --nproc-per-node 8 recipes/grpo.py internvl --data questions.jsonl --reward mine.py:score
python train_qwen2vl.py --mode export --init runs/qwen2vl-grpo --out merged
"""

import sys
from pathlib import Path

# Import common first, because it says what to install if a dependency is missing.
if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import common
else:
    import vltune.common as common  # type: ignore[no-redef]

import copy
import math
import os
import random
import runpy
import statistics
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor

from vltune import api, recipe_loader, ranks
from vltune.api import (
    NonNegativeFloat,
    BadRow,
    Batch,
    PositiveInt,
    Pack,
    Completion,
    Row,
    Sample,
    fail,
)
from vltune.scores import scoring

# ------------------------------------------------------------------------------------------ options


@dataclass
class Options:
    """These are added to the script's options. --batch-size counts questions, not answers."""

    # a metric's name, or FILE.py:FUNCTION for a function of (answer, row)
    reward: str | None = None
    # the number of answers that are sampled for each question
    samples: Annotated[int, 2, math.inf] = 8
    # the sampling temperature in training; evaluation is greedy
    temperature: NonNegativeFloat = 1.0
    epochs: PositiveInt = 1  # passes over the data
    lr: NonNegativeFloat = 1e-6  # the peak learning rate

    objective = "grpo"
    reads = ("questions",)
    own_scores = ("reward",)  # extra metrics that --best accepts
    trains_on_its_answers = True  # so --resume has to keep the same decoding options


def check_options(opts: Any) -> None:
    if not opts.reward:
        fail("give --reward: a metric's name such as exact_match, or FILE.py:FUNCTION")
    file, _, function = opts.reward.rpartition(":")
    if file:
        opts.reward = f"{os.path.abspath(os.path.expanduser(file))}:{function}"  # for --resume
    if opts.temperature < 1e-6 or opts.top_k == 1 or opts.top_p == 0 or not opts.max_new_tokens:
        fail(
            "all answers to a question would be the same; "
            "raise --temperature, --top-k, --top-p or --max-new-tokens"
        )
    if opts.patience and not opts.best:
        opts.best = "reward"  # GRPO does not optimize the loss on the dataset's answers


# ------------------------------------------------------------------------------------------ rewards

Reward = Callable[[Sample, Completion], Any]


def metric_of(name: str, sample: Sample, answer: Completion) -> float | None:
    """Score an answer with a metric, or return None if the row has no reference for it."""
    return scoring.score_one(scoring.as_record(sample, answer), [name]).get(name)


def load_reward(name: str) -> Reward:
    """Load a metric or a user's function. Only with a function may a row have no reference."""
    metrics = [*scoring.ALWAYS, *scoring.OF_ONE_ANSWER, "iou"]
    if name in metrics:
        return partial(metric_of, name)

    file, _, function_name = name.rpartition(":")
    if not file:
        fail(f"--reward {name} is neither FILE.py:FUNCTION nor one of {', '.join(metrics)}")
    if not Path(file).is_file():
        fail(f"--reward names {file}, which is not a file")
    sys.path.append(str(Path(file).parent))  # so that it can import the files beside it
    function = runpy.run_path(file).get(function_name)
    if not callable(function):
        fail(f"{file} has no function {function_name}(answer, row); check --reward")
    return lambda sample, answer: function(answer, copy.deepcopy(sample.columns))


def rewards_of(
    reward: Reward, samples: Sequence[Sample], answers: Sequence[Completion]
) -> list[float]:
    """Compute the rewards. All ranks call this together, and all raise BadRow if one fails."""
    rewards, failure = [], None
    for sample, answer in zip(samples, answers, strict=True):
        try:
            value = reward(sample, answer)
            if hasattr(value, "__float__") and math.isfinite(value):
                rewards.append(float(value))
                continue
            cause = f"returned {value!r:.80}, and not a finite number"
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"raised {error!r:.200} at {Path(frame.filename).name}, line {frame.lineno}"
        failure = f"{sample.file}, row {sample.row}: for the answer {answer!r:.80} --reward {cause}"
        break

    for rank_failure in ranks.all_gather_object(failure):
        if rank_failure:
            advice = "Any steps so far are saved. Fix the reward, and continue with --resume"
            raise BadRow(f"{rank_failure}.\n{advice}")
    return rewards


def advantages_of(group: list[float]) -> list[float]:
    """Normalise the rewards of one question's answers by their mean and standard deviation."""
    mean = statistics.mean(group)  # exact, so equal rewards give exactly 0
    deviation = statistics.stdev(group)
    return [(reward - mean) / (deviation + 1e-4) for reward in group]


# ----------------------------------------------------------------------------------------- sampling


def encode(prompter: Any, sample: Sample, training: bool = False) -> Row:
    row = prompter.row(sample, training)
    name = prompter.opts.reward
    if ":" not in name and metric_of(name, row.sample, Completion("")) is None:
        wanted = "boxes under `objects`" if name == "iou" else "answer"
        raise BadRow(
            f"the row has no {wanted} for --reward {name} to compare with; "
            "add that, or give --reward FILE.py:FUNCTION"
        )
    return row


def prepare(prompter: Any, samples: list[Sample], training: bool) -> Batch:
    """Repeat each question --samples times. The copies share all their prompt tokens."""
    opts = prompter.opts
    batch = prompter.batch(samples, training, partial(encode, prompter, training=training))
    if not training:
        return batch

    # A sample's index seeds its generation, so each copy gets a new random index in every step.
    questions = [row.prompt() for row in batch.rows]
    copies = []
    for question in questions:
        for _ in range(opts.samples):
            sample = replace(question.sample, index=random.getrandbits(62))
            copies.append(replace(question, sample=sample))
    batch_size = opts.batch_size * opts.samples
    prompts = prompter.packed(copies, batch_size, to_generate=True, together=opts.samples)
    return batch._replace(packs=[], prompts=prompts, rows=questions)


def sample_answers(model: Any, prompter: Any, batch: Batch) -> list[Completion]:
    """Generate the answers, and return them in the prompts' order, not in the order they finish."""
    model.eval()
    indices = [sample.index for pack in batch.prompts for sample in pack.samples]
    answered = api.answer(model, prompter, batch.prompts, len(indices))
    replies = {sample.index: reply for sample, reply in answered}
    return [replies[index] for index in indices]


def keeping_features(model: Any, steps: Iterable[tuple[int, Batch]]) -> Iterator[tuple[int, Batch]]:
    """Keep a frozen encoder's image features for a step, as sampling and training both use them."""
    for step in steps:
        with model.cache.one_batch():
            yield step


def sampled_ids(reply: Completion) -> list[int]:
    """Return the sampled ids with their stop token. Re-tokenizing the text could give other ids."""
    if reply.stop is None:
        return reply.ids
    return [*reply.ids, reply.stop]


def weighted_packs(
    questions: list[Row], sampled: list[list[int]], advantages: list[float], prompter: Any
) -> list[tuple[Pack, Tensor]]:
    """Pack the questions with their answers. Each pack comes with its tokens' advantages."""
    rows, weights = [], []
    for question, ids, advantage in zip(questions, sampled, advantages, strict=True):
        if advantage != 0:  # a zero advantage gives no gradient
            rows.append(question.continued(ids, supervised=True))
            weights += [advantage] * len(ids)
    if not rows:
        return []
    packs = prompter.packed(rows, prompter.opts.batch_size * prompter.opts.samples)
    parts = torch.tensor(weights).split([len(pack.targets) for pack in packs])
    return list(zip(packs, parts, strict=True))


# --------------------------------------------------------------------------------------- evaluation


def evaluate(
    script: Any, reward: Reward, model: Any, prompter: Any, samples: list[Sample]
) -> api.Evaluation:
    """Compute the usual loss and metrics, and the mean reward of the greedy answers."""
    greedy = prompter.but(temperature=0.0)
    evaluation = api.evaluate(model, greedy, samples, script.token_losses, partial(prepare, greedy))

    asked = [result.sample for result in evaluation.results]
    rewards = rewards_of(reward, asked, [result.prediction for result in evaluation.results])
    pairs = zip(asked, rewards, strict=True)
    evaluation.add_row_scores({sample.index: {"reward": value} for sample, value in pairs})
    return evaluation


# ----------------------------------------------------------------------------------------- training


def train(script: Any, reward: Reward, opts: Any) -> None:
    prompter = script.Prompter(opts)
    data = api.read_data(opts, prompter, partial(encode, prompter))  # also splits it
    api.plan_memory(opts, script.Model, prompter, script.model_sizes)
    model = script.load_model(opts)

    # Mixed precision: trained weights stay in fp32, and the scaler keeps fp16 from underflowing.
    device, dtype = torch.device(opts.device), common.DTYPES[opts.dtype]
    scaler = common.grad_scaler(opts)

    learning_rates = {"vision": opts.vision_lr, "projector": opts.projector_lr}
    groups = common.parameter_groups(model, model.part_of, opts.lr, **learning_rates)
    parameters = [parameter for group in groups for parameter in group["params"]]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.999))
    optimizer = adamw(groups, weight_decay=opts.weight_decay, fused=device.type != "mps")
    gradients = common.flat_gradients(parameters)

    # The run folder. With --resume, this restores the weights, the optimizer and the step.
    run = api.Run(opts, data, model, prompter, optimizer, scaler, partial(evaluate, script, reward))
    run.cache_features()
    run.evaluate()  # the baseline

    for step, batch in keeping_features(model, run.batches(partial(prepare, prompter))):
        common.seed(opts.seed, step, ranks.rank())

        # Set this step's learning rate.
        lr_scale = common.cosine_schedule(step, run.steps, opts.warmup)
        for group in optimizer.param_groups:
            group["lr"] = group["base_lr"] * lr_scale

        # Sample each question's answers, and compute their rewards.
        replies = sample_answers(model, prompter, batch)
        asked = [question for question in batch.rows for _ in range(opts.samples)]
        try:
            rewards = rewards_of(reward, [question.sample for question in asked], replies)
        except BadRow:
            run.save()
            raise

        # An answer's advantage is relative to the other answers to the same question.
        advantages = []
        for start in range(0, len(rewards), opts.samples):
            advantages += advantages_of(rewards[start : start + opts.samples])
        sampled = [sampled_ids(reply) for reply in replies]
        packs = weighted_packs(asked, sampled, advantages, prompter)

        # The loss is a mean over the sampled tokens of the whole step, on all ranks.
        answers, tokens, all_packs = ranks.all_reduce_ints(
            len(sampled), sum(map(len, sampled)), len(packs)
        )

        # Accumulate gradients, one pack at a time, at the sampling temperature. Each answer is used
        # for only one update, so PPO's probability ratio is 1 and needs no clipping.
        recipe_loader.without_dropout(model)
        total = scaler.scale(torch.zeros((), device=device))  # init the scaler, even with no rows
        for pack, token_advantages in packs:
            # The cast cache is off, as it could keep a weight that was cast under no_grad.
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                losses = script.token_losses(model, pack.to(device), opts.temperature)
            loss = (api.upload(token_advantages, device) * losses).sum() / tokens
            scaler.scale(loss).backward()
            total += loss.detach()
            del losses, loss  # or their autograd graph would outlive the next forward pass

        # All-reduce in place of DDP, and clip.
        ranks.all_reduce(gradients)
        ranks.all_reduce(total)
        scaler.unscale_(optimizer)
        norm = common.clip(gradients, parameters, opts.grad_clip)
        step_loss, grad_norm = torch.stack([total, norm]).tolist()

        # Skip the update if the loss or gradient is not finite. Several such steps end the run.
        if tokens and math.isfinite(step_loss + grad_norm):
            optimizer.step()
        scaler.update()
        optimizer.zero_grad(set_to_none=False)  # the gradients stay views of the flat buffer

        total_reward = sum(ranks.all_gather_object(sum(rewards)))
        scores = {"loss": step_loss, "reward": total_reward / max(answers, 1)}
        scores["answer_tokens"] = tokens / max(answers, 1)
        run.log(step, **scores, lr=opts.lr * lr_scale, grad_norm=grad_norm)
        if answers and not all_packs and ranks.rank() == 0:
            ranks.warn_once(
                "in a step, all answers to each question got the same reward, which gives no "
                "gradient; if that is common, start from a fine-tuned model or give partial "
                "credit. A reward function can read any reasoning from answer.thinking"
            )

        if run.is_due(opts.save_every):
            run.save()
        if run.is_due(opts.eval_every):
            run.evaluate()
        if run.should_stop():  # after Ctrl-C or SIGTERM, or when --patience runs out
            break

    run.save()
    run.report()  # the final scores, the control with shuffled images, and the verdict


# --------------------------------------------------------------------------------------------- main


def main(argv: Sequence[object] | None = None) -> Path:
    script, opts = recipe_loader.read_command(Options, argv, __doc__)
    check_options(opts)
    reward = load_reward(opts.reward)
    with api.command(opts):
        if opts.mode == "train":
            train(script, reward, opts)
        else:
            prompter = script.Prompter(opts)
            script.run_check(prompter, partial(encode, prompter))
    return Path(opts.out)


if __name__ == "__main__":
    main()

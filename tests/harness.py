"""How the tests drive the scripts. A script joins the shared suite by an entry in SCRIPTS."""

import importlib
import itertools
import json
import multiprocessing
import os
import random
import re
import socket
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import preload
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from vltune import api, cli, options
from vltune.data import dataset
from vltune.data.samples import Sample
from vltune.run import config_merge
from vltune.run.inheriting import load_init_state
from vltune.tree import attention, packing
from vltune.tree.answers import Generation
from vltune.tree.decoder_runner import DecoderRunner

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures"
REFERENCE = ROOT.parent / "shared/reference"
needs_release = pytest.mark.skipif(
    not REFERENCE.is_dir(), reason="the releases' real files are not in ../shared"
)


@dataclass(frozen=True)
class Script:
    family: str
    fixture: str
    flags: tuple = ()
    end: str = ""  # what is supervised after an answer
    controls: str = ""  # role, end and image tokens, as a user might type them
    chat: bool = True  # takes system turns and rows with no image
    contrastive: bool = False  # its loss is over pairs of rows, not tokens

    @property
    def module(self):
        return importlib.import_module(f"train_{self.family}")

    @property
    def parts(self):
        """Its functions, as the modes call them."""
        return self.module.SCRIPT

    @property
    def part_of(self):
        return self.module.Model.part_of

    @property
    def folder(self):
        return FIXTURES / self.fixture

    @property
    def model(self):
        return self.folder / "checkpoint"

    @property
    def samples(self):
        return self.folder / "samples.jsonl"

    def argv(self, *flags):
        usual = (*self.flags, "--device", "cpu", "--max-new-tokens", 12)
        if not {"--init", "--text-model"} & set(flags):
            usual += ("--model", self.model)
        return [str(flag) for flag in (*usual, *flags)]

    def run(self, *flags):
        return self.module.main(self.argv(*flags))

    def training(self, out, *flags, data=None):
        recipe = ("--lr", 1e-3, "--batch-size", 4, "--grad-accum", 1, "--max-steps", 3)
        if not (self.contrastive or "--init" in flags):
            tunes = [after for flag, after in itertools.pairwise(flags) if flag == "--tune"]
            recipe += ("--tune", "lora")
            if (tunes or ["lora"])[-1] in ("lora", "moelora") or "--lora-vision" in flags:
                recipe += ("--lora-rank", 4)
        return ("--data", data or self.samples, "--out", out, "--log-every", 1, *recipe, *flags)

    def train(self, out, *flags, data=None):
        self.run(*self.training(out, *flags, data=data))
        return out

    def evaluate(self, out, *flags, data=None):
        out = self.run("--mode", "eval", "--data", data or self.samples, "--out", out, *flags)
        return lines(out / "predictions.jsonl")

    def losses(self, out, *flags, data=None):
        return [row["loss"] for row in self.evaluate(out, "--max-new-tokens", 0, *flags, data=data)]

    def options(self, *flags):
        """Those of --mode ask, though with any flag of training."""
        given = options.read_flags(self.module.Options, self.argv(*flags), "")
        return config_merge.resolve(self.module.Options, {"mode": "ask"} | given)

    def prompter(self, *flags):
        opts = self.options(*flags)
        cli.resolve_options(opts)
        return self.module.Prompter(opts)

    def loaded(self, *flags):
        prompter = self.prompter(*flags)
        return self.parts.model_for(prompter), prompter

    def generated(self, model, prompter, prompts):
        """Each prompt's answer, in their order."""
        prompts = [
            replace(row, sample=replace(row.sample, index=i)) for i, row in enumerate(prompts)
        ]
        packs = prompter.packed(prompts, len(prompts), to_generate=True)
        found = api.answer(model, prompter, packs, len(prompts))
        return [reply for _, reply in sorted(found, key=lambda pair: pair[0].index)]

    def rows(self, prompter, data=None):
        opts = prompter.opts.but(prompt="")
        samples, _ = dataset.read_samples(str(data or self.samples), opts, ["train"])
        return [prompter.row(sample) for sample in samples]


QWEN = Script(
    "qwen2vl",
    "qwen2vl",
    end="<|im_end|>\n",
    controls="<|im_end|><|im_start|><|image_pad|><|endoftext|>",
)
INTERNVL = Script(
    "internvl", "internvl", end="<|end|>", controls="<|end|><|user|><IMG_CONTEXT></img></s>"
)
BLIP_1 = Script("blip2", "blip2", chat=False, contrastive=True)
BLIP_2 = Script("blip2", "blip2/opt", ("--dropout", 0), end="\n", controls="</s><pad>", chat=False)
VISUALGLM = Script("visualglm", "visualglm", controls="<eop>[gMASK]<sop><pad></img>")
XCOMPOSER = Script(
    "xcomposer",
    "xcomposer",
    end="[UNUSED_TOKEN_145]",
    controls="[UNUSED_TOKEN_145][UNUSED_TOKEN_146]</s>",
)
SCRIPTS = {"qwen2vl": QWEN, "internvl": INTERNVL, "blip2-1": BLIP_1, "blip2-2": BLIP_2}
SCRIPTS |= {"visualglm": VISUALGLM, "xcomposer": XCOMPOSER}
QWEN_3 = replace(QWEN, family="qwen3vl", fixture="qwen3vl")
QWEN_3_5 = replace(QWEN_3, fixture="qwen3vl/qwen3_5")
SCRIPTS |= {"qwen3vl": QWEN_3, "qwen3_5": QWEN_3_5}
SMOLVLM = Script(
    "smolvlm",
    "smolvlm",
    end="<end_of_utterance>",
    controls="<end_of_utterance><|im_start|><fake_token_around_image><global-img><row_1_col_1>",
)
SCRIPTS["smolvlm"] = SMOLVLM


def generated_as(prompter, sample, text):
    """The reply to a sample, had the model said this."""
    ids = Generation(sample, (), 1, seed=0)
    ids += prompter.encode(text)
    return prompter.reply(sample, ids)


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_json(path):
    return json.loads(path.read_text())


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tiles(folder, count, answer_of, rows_each=1, more=lambda _number: {}):
    """A file of rows about `count` different images."""
    rows = []
    for number in range(count):
        pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype="uint8")
        Image.fromarray(pixels).save(folder / f"{number}.png")
        for row in range(rows_each):
            rows.append({"image": f"{number}.png", "answer": answer_of(number, row)} | more(number))
    return write_lines(folder / "rows.jsonl", rows)


def weights(run):
    return load_file(next((run / "weights").glob("*.safetensors")))


def learnt(run):
    """A run's tensors, under the model's own names."""
    return load_init_state(options.Options(init=str(run))).tensors


def steps(run, key="loss"):
    return [line[key] for line in lines(run / "log.jsonl") if "lr" in line]


def assert_identical(a, b):
    assert a.keys() == b.keys()
    assert [name for name in a if not torch.equal(a[name], b[name])] == []


def relative_error(a, b):
    return ((a - b).norm() / b.norm()).item()


def refusal(call, *args, **kwargs):
    """The message of a user's mistake, which has to be short."""
    with pytest.raises(SystemExit) as stopped:
        call(*args, **kwargs)
    message = stopped.value.code
    assert isinstance(message, str) and message.startswith("error: ") and message.count("\n") <= 1
    return message


def tensor_table(path):
    rows = [line.split("\t") for line in path.read_text().splitlines()[1:]]
    return {row[0]: [int(size) for size in re.findall(r"\d+", row[1])] for row in rows}


def assert_steps_on_the_meta_device(script, model, prompter, rows):
    """Reading any value would raise, so nothing waits for the device."""
    prompter.opts.device = "meta"
    model.opts = prompter.opts
    model.runner = DecoderRunner(model, model.decoder, prompter.opts)
    pack = packing.merge_rows(rows).to("meta")
    script.module.token_losses(model, pack).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def random_pack(seed):
    """Rows that branch off each other anywhere, or repeat another, or are its start."""
    rng = random.Random(seed)
    rows = [[]]
    for _ in range(rng.randint(1, 12)):
        earlier = rng.choice(rows)
        start = earlier[: rng.randint(0, len(earlier))]
        rows.append(start + rng.choices(range(4), k=rng.choice([0, 1, 5, 150])) or [0, 1])
    return packing.merge_rows([packing.Row(Sample((), ()), ids, ids) for ids in rows[1:]])


def assert_equals_the_mask(tree, pack, size, dtype, tolerance, device="cpu", length=0):
    """A tree's attention, forward and backward. A fixed one is padded to `length`."""
    tokens = len(pack.ids)
    generator = torch.Generator().manual_seed(0)
    q, k, v, slopes = (
        torch.randn(length or tokens, heads, size, generator=generator).to(device, dtype)
        for heads in (4, 2, 2, 4)
    )
    mask = attention.whole_mask(torch.tensor(pack.starts), torch.tensor(pack.ends)).to(device)

    def by_the_mask(*inputs):
        return attention.by_mask(*(part[:tokens].float() for part in inputs), mask)

    results = []
    for attend in (partial(tree.attend, None), by_the_mask):
        inputs = [part.clone().requires_grad_() for part in (q, k, v)]
        output = attend(*inputs)[:tokens]
        gradients = torch.autograd.grad(output, inputs, slopes[:tokens].to(output.dtype))
        results.append(torch.cat([part.flatten().float() for part in (output, *gradients)]))
    assert relative_error(*results) < tolerance


def assert_matches_reference(script, case, out, *flags, data=None, slot=None, tolerance=1e-4):
    """Ids, labels and greedy tokens by the script's parts; losses and answers by --mode eval."""
    prompter = script.prompter(*flags)
    model = script.parts.model_for(prompter)
    predictions = script.evaluate(out, *flags, data=data)
    for row, line, expected in zip(
        script.rows(prompter, data), predictions, case["samples"], strict=True
    ):
        assert [slot if i < 0 else i for i in row.ids] == expected["input_ids"]
        assert row.labels == expected["labels"]
        assert line["tokens"] == expected["n_supervised"]
        assert line["loss"] == pytest.approx(expected["loss"], abs=tolerance)
        assert line["prediction"].strip() == expected["greedy_text"].strip()
        (reply,) = script.generated(model, prompter, [row.prompt()])
        assert reply.ids == [i for i in expected["greedy_ids"] if i not in prompter.stops]


# Processes are forked from a server that has the libraries loaded, which saves seconds on each.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([preload.__name__, __name__])


def child(script, flags, environment, prepare):
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if prepare:
        prepare(script)
    script.run(*flags)


def start(script, flags, ranks=1, prepare=None):
    """Start a script as torchrun would. `prepare` runs first in each process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": str(ranks),
        }
    arguments = [(script, flags, group | {"RANK": str(rank)}, prepare) for rank in range(ranks)]
    processes = [PROCESSES.Process(target=child, args=own) for own in arguments]
    for process in processes:
        process.start()
    return processes


def finish(processes):
    deadline = time.monotonic() + 120
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def launch(script, flags, ranks=1, prepare=None):
    assert finish(start(script, flags, ranks, prepare)) == [0] * ranks

"""The estimate of a GPU's memory, against bytes counted on fake tensors at the real sizes."""

import importlib
import json
from functools import partial

import psutil
import pytest
import torch
import torch.nn.functional as F
from harness import QWEN, relative_error
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from tools import random_model, real_sizes
from vltune import api, cli, options
from vltune.data import dataset
from vltune.model import fusion, memory
from vltune.run import config_merge
from vltune.tree import packing, trees


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return real_sizes.write_questions(tmp_path_factory.mktemp("memory") / "data", 4)


def real_size(name, data, folder, *flags):
    """A script, and its options for a model of the release's sizes."""
    family, shape = real_sizes.RELEASES[name]
    model = real_sizes.write(family, shape, folder / "model", [data], "meta")
    script = importlib.import_module(random_model.script_of(family))
    flags = ("--model", model, "--data", data, "--out", folder / "run", "--dtype", "bf16", *flags)
    given = options.read_flags(script.Options, [*flags, "--device", "cpu"], "")
    opts = config_merge.resolve(script.Options, given)
    cli.resolve_options(opts)
    return script, opts


def sizes_of(script, opts):
    return memory.measure(script.Model, script.Prompter(opts), script.SCRIPT.model_sizes)


def counted_bytes(script, opts, pack, prompter):
    """Of the weights with what training adds to them, and of what a forward pass keeps."""
    model = script.load_model(opts.but(device="meta"))
    weights = sum(own.nbytes * (4 if own.requires_grad else 1) for own in model.parameters())

    kept = {}

    def keep(tensor):
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with FakeTensorMode(allow_non_fake_inputs=True):
        model.to_empty(device="cpu").train()
        model.opts = model.runner.opts = opts
        hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
        with hooks, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            script.token_losses(model, pack)
    for weight in model.parameters():
        kept.pop(id(weight.untyped_storage()), None)
    return weights, sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("Qwen2-VL-2B", (), marks=pytest.mark.slow),
        ("Qwen2-VL-7B", ("--tune", "full")),
        ("Qwen3-VL-4B", ()),
        pytest.param("Qwen3.5-0.8B", (), marks=pytest.mark.slow),
        pytest.param("InternVL2-4B", (), marks=pytest.mark.slow),
        pytest.param("VisualGLM-6B", (), marks=pytest.mark.slow),
        pytest.param("XComposer2-7B", (), marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_estimate_is_within_a_fifth_of_the_count(name, flags, data, tmp_path, monkeypatch):
    if psutil.virtual_memory().total < 20e9:
        pytest.skip("mapping a 7B's file takes 20 GB of memory, though none of it is read")
    script, opts = real_size(name, data, tmp_path, *flags)
    prompter = script.Prompter(opts)
    samples, _ = dataset.read_samples(str(data), opts, ["train"])
    pack = packing.merge_rows([prompter.row(own) for own in samples[::5]], opts.share_prefix)

    # As on a GPU: the tower's features are cached, attention keeps only its inputs,
    # the norms are torch's own, and dropout's mask takes a byte.
    width = sizes_of(script, opts).feature_width
    for i, picture in enumerate(pack.pictures):
        features = torch.zeros(picture.tokens, width, dtype=torch.bfloat16)
        pack.pictures[i] = picture._replace(features=features)

    def as_flash(_tree, _layer, q, k, v, *_):
        return checkpoint(lambda q, k, v: q * k.mean() * v.mean(), q, k, v, use_reentrant=False)

    def torchs_norm(x, gain, eps):
        return F.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)

    monkeypatch.setattr(trees.EagerTree, "attend", as_flash)
    monkeypatch.setattr(api, "rms_norm", torchs_norm)
    monkeypatch.setattr(fusion, "is_faster_fused", lambda _x: True)
    monkeypatch.setattr(F, "dropout", lambda x, p, *_: torch.native_dropout(x, p, True)[0])

    weights, kept = counted_bytes(script, opts, pack, prompter)
    sizes = sizes_of(script, opts)
    estimate = partial(pytest.approx, rel=0.2)
    assert memory.weight_bytes(opts, sizes) == estimate(weights)
    assert memory.kept_bytes(opts, sizes, len(pack.ids), checkpointing=False) == estimate(kept)


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("Qwen2-VL-2B", 16), ("Qwen2-VL-7B", 24), ("VisualGLM-6B", 24), ("XComposer2-7B", 24)],
)
def test_the_defaults_fit_common_cards(name, gigabytes, data, tmp_path):
    flags = () if "2B" in name else ("--quantize", "4bit")
    script, opts = real_size(name, data, tmp_path, *flags)
    assert memory.choose(opts, sizes_of(script, opts), free=(gigabytes - 1) * 1e9)


def test_smaller_packs_are_chosen_before_checkpointing_and_a_flag_wins(data, tmp_path, monkeypatch):
    script, opts = real_size("Qwen2-VL-2B", data, tmp_path)

    def fitted(gigabytes, **given):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (gigabytes * 1e9, 0))
        own = opts.but(device="cuda:0", given=frozenset(given), **given)
        memory.fit(own, script.Model, script.Prompter(opts), script.SCRIPT.model_sizes)
        return own.pack_tokens, own.grad_checkpointing

    assert fitted(80) == (16384, False)
    assert fitted(80, fast=True) == (8192, False)
    assert fitted(80, grad_checkpointing=True) == (4096, True)
    assert fitted(24) == (4096, False)
    assert fitted(16) == (2048, False)
    assert fitted(10)[1]
    assert fitted(10, grad_checkpointing=False) == (1024, False)
    assert fitted(10, pack_tokens=3000) == (3000, True)  # which does not turn checkpointing off


def test_packs_stay_small_where_attention_takes_a_mask(data, tmp_path):
    script, opts = real_size("Qwen2-VL-2B", data, tmp_path, "--attention", "dense")
    assert memory.choose(opts, sizes_of(script, opts), free=1e12) == (4096, False)


def test_what_was_chosen_is_recorded_and_a_resume_keeps_it(tmp_path, monkeypatch):
    def fit(opts, *_):
        opts.pack_tokens = opts.pack_tokens or next(choices)

    choices = iter([300, 400])
    monkeypatch.setattr(api, "plan_memory", fit)
    run = QWEN.train(tmp_path / "run")
    QWEN.run("--resume", "--out", run)
    assert json.loads((run / "config.json").read_text())["pack_tokens"] == 300


def test_a_mac_gets_packs_that_fit_its_memory(data, tmp_path, monkeypatch):
    script, opts = real_size("Qwen3-VL-2B", data, tmp_path)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11e9)  # of a 16 GB laptop
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 0)
    opts = opts.but(device="mps")
    memory.fit(opts, script.Model, script.Prompter(opts), script.SCRIPT.model_sizes)
    assert (
        memory.needed(opts, sizes_of(script, opts), opts.pack_tokens, opts.grad_checkpointing)
        < 11e9
    )


def test_a_row_of_the_greatest_length_fits_a_small_card(data, tmp_path, monkeypatch):
    script, opts = real_size("Qwen3-VL-2B", data, tmp_path)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (15e9, 0))
    opts = opts.but(device="cuda:0")
    memory.fit(opts, script.Model, script.Prompter(opts), script.SCRIPT.model_sizes)
    assert not opts.checkpoints(opts.pack_tokens)
    for tokens in range(1024, opts.max_length + 1, 512):
        assert memory.needed(opts, sizes_of(script, opts), tokens, opts.checkpoints(tokens)) < 15e9


@pytest.mark.parametrize("flags", [(), ("--compile",)], ids=["plain", "fast"])
def test_only_packs_longer_than_planned_are_checkpointed(
    flags, chat, captions, gradients, tmp_path, monkeypatch
):
    lengths = {True: set(), False: set()}
    run = trees.Tree.run

    def spy(tree, layer, x, *inputs, **how):
        if torch.is_grad_enabled() and isinstance(tree, trees.EagerTree):
            lengths[tree.checkpointing].add(len(tree.pack.ends))
        return run(tree, layer, x, *inputs, **how)

    recipe = ("--batch-size", 8, "--max-steps", 1, "--pack-tokens", 1, "--train-vision")
    recipe += ("--lora-dropout", 0)
    monkeypatch.setattr(trees.Tree, "run", spy)
    chat.train(tmp_path / "usual", *recipe, data=captions)
    planned = min(lengths[False])
    longer = lengths[False] - {planned}
    assert longer and not lengths[True]

    monkeypatch.setattr(options.Options, "planned_tokens", planned)
    monkeypatch.setattr(options.Options, "planned_patches", 1)
    lengths[False].clear()
    with torch.compiler.set_stance("force_eager"):
        chat.train(tmp_path / "run", *recipe, *flags, data=captions)
    assert lengths[True] >= longer and lengths[False] == (set() if flags else {planned})
    assert relative_error(*gradients) < 1e-4

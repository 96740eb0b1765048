"""Each way to attend gives what the whole mask gives."""

import numpy as np
import pytest
import torch
from harness import assert_equals_the_mask, random_pack, relative_error

from vltune import kernels
from vltune.data.samples import Sample
from vltune.options import Options
from vltune.tree import attention, kv_cache, packing, trees
from vltune.tree.varlen import VarlenAttention


@pytest.mark.parametrize("seed", range(25))
def test_query_chunks_equal_the_mask_on_random_trees(seed, monkeypatch):
    monkeypatch.setitem(trees.QUERY_CHUNK, "cpu", 16)
    pack = random_pack(seed)
    assert_equals_the_mask(
        trees.EagerTree(pack, Options(device="cpu")), pack, 8, torch.float32, 1e-5
    )


def test_stretches_give_a_model_the_dense_masks_gradients(
    chat, captions, gradients, tmp_path, monkeypatch
):
    calls, by_mask = [], attention.by_mask
    monkeypatch.setattr(attention, "by_mask", lambda *a, **k: calls.append(0) or by_mask(*a, **k))
    monkeypatch.setitem(trees.QUERY_CHUNK, "cpu", 16)
    flags = ("--tune", "full", "--batch-size", 8, "--max-steps", 1, "--pack-tokens", 4096)
    chat.train(tmp_path / "dense", *flags, "--attention", "dense", data=captions)
    in_one_piece = len(calls)
    chat.train(tmp_path / "auto", *flags, data=captions)
    assert len(calls) > 3 * in_one_piece
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("lengths", [(4, 4, 4), (6, 2, 5), (300, 3)])
def test_a_towers_windows_are_attended_apart(lengths):
    q, k, v = torch.randn(3, sum(lengths), 2, 8, generator=torch.Generator().manual_seed(0))
    window = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    wanted = attention.by_mask(q, k, v, window[:, None] == window)
    found = VarlenAttention(list(lengths), Options(device="cpu")).attend(q, k, v)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("seed", range(8))
def test_plain_products_equal_the_mask_in_bf16(seed, monkeypatch):
    monkeypatch.setattr(kernels, "cpu_has_bf16", lambda: True)
    monkeypatch.setitem(trees.QUERY_CHUNK, "cpu", 48)
    pack = random_pack(seed)
    tree = trees.EagerTree(pack, Options(device="cpu"))
    assert_equals_the_mask(tree, pack, 8, torch.bfloat16, 1e-2)
    assert "for_products" in vars(tree)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_generation_attends_rightly_where_the_products_are_huge(dtype):
    """As they are in Qwen2, whose queries and keys have large biases and no norm."""
    q, k, v = torch.randn(3, 21, 2, 16, generator=torch.Generator().manual_seed(0))
    q[..., 0], k[..., 0] = 256, 300
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    pack = packing.merge_rows([packing.Row(Sample((), ()), [1] * 20, [1] * 20)])

    with torch.autocast("cpu", dtype):
        prompts = kv_cache.Prefill(pack, Options(device="cpu"))
        prompts.attend("layer", q[:20], k[:20], v[:20])
        cache = kv_cache.KVCache(prompts, slots=1, room=4)
        cache.enlarge(pages=1, room=4)
        cache.store(prompts, np.arange(20))
        cache.admit(prompts, 0, [np.arange(20)])
        cache.begin_step([0])
        found = cache.attend("layer", q[20:], k[20:], v[20:])
    wanted = attention.by_mask(q[20:].double(), k.double(), v.double(), None)
    assert relative_error(found.double(), wanted) < 0.02


@pytest.mark.parametrize(
    ("device", "prefix", "tokens"),
    [("cpu", 5, 5 + 30), ("cuda", 5, 15 + 30), ("cuda", 40, 40 + 30)],
)
def test_a_gpu_does_not_share_a_prefix_of_a_few_tokens(device, prefix, tokens):
    sequences = [[0] * prefix + [row] * 10 for row in (1, 2, 3)]
    rows = [packing.Row(Sample((), ()), ids, ids) for ids in sequences]
    (pack,) = packing.pack_rows(rows, Options(device=device), max_rows=3)
    assert len(pack.ids) == tokens

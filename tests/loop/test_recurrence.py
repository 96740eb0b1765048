"""The chunked delta rule on a tree, against its definition on each row alone."""

import math

import numpy as np
import pytest
import torch
from harness import random_pack, relative_error
from torch.utils._python_dispatch import TorchDispatchMode

from vltune.data.samples import Sample
from vltune.tree import packing, recurrence


def inputs_for(tokens):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, tokens, 2, 4, generator=generator, dtype=torch.float64)
    log_decay, beta = torch.rand(2, tokens, 2, generator=generator, dtype=torch.float64)
    k = k / k.norm(dim=-1, keepdim=True)
    return [x.requires_grad_() for x in (q, k, v, -log_decay / 20, beta)]


def on_the_tree(plan, q, k, v, log_decay, beta, spare_bytes=math.inf):
    taps = recurrence.recent(v.flatten(1), 4, plan)
    v = sum((age + 1) * tap for age, tap in enumerate(reversed(taps))).view_as(v)
    return recurrence.delta_rule(q, k, v, log_decay, beta, plan=plan, spare_bytes=spare_bytes)


def token_by_token(pack, q, k, v, log_decay, beta):
    states, outputs = {}, []
    for token in range(len(pack.ids)):
        path = pack.path(token)
        value = sum((age + 1) * v[place] for age, place in enumerate(path[::-1][:4]))
        state = states[path[-2]] if len(path) > 1 else q.new_zeros(2, 4, 4)
        state = state * log_decay[token].exp()[:, None, None]
        correction = beta[token][:, None, None] * (value[:, None] - k[token][:, None] @ state)
        states[token] = state + k[token][:, :, None] * correction
        outputs.append((q[token][:, None] @ states[token])[:, 0])
    return torch.stack(outputs)


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_are_those_of_each_row_alone(seed):
    pack = random_pack(seed)
    tokens = len(pack.ids)
    length = tokens + 30 if seed % 2 else 0  # padded as for a CUDA graph, or not
    plan = recurrence.chunk_plan(pack.ends, length=length)
    inputs = inputs_for(length or tokens)

    found = on_the_tree(plan, *inputs, spare_bytes=math.inf if seed % 3 else 0)[:tokens]
    results = []
    for output in (found, token_by_token(pack, *inputs)):
        gradients = torch.autograd.grad(output.sin().sum(), inputs)
        results.append(torch.cat([part.flatten() for part in (output, *gradients)]))
    assert relative_error(*results) < 1e-9


def pack_of(rows):
    return packing.merge_rows([packing.Row(Sample((), ()), ids, ids) for ids in rows])


def test_the_levels_follow_the_depth_of_the_tree_and_not_its_number_of_chunks():
    rows = [[image] * 250 + [10 + question] * 20 for image in range(3) for question in range(6)]
    plan = recurrence.chunk_plan(pack_of(rows).ends)
    assert len(plan.tokens) == 30 and plan.levels.shape == (4, 3)


def test_a_lopsided_tree_needs_little_padding():
    rows = [[0] * 4000, *([row] * 130 for row in range(1, 16))]
    plan = recurrence.chunk_plan(pack_of(rows).ends, length=6144)
    assert plan.levels.numel() < 1.5 * np.count_nonzero(plan.cells < plan.levels.numel())


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("spare_bytes", "solves"), [(math.inf, 1), (0, 2)])
def test_nothing_scatters_and_only_a_lack_of_memory_recomputes(spare_bytes, solves):
    pack = random_pack(0)
    plan, inputs = recurrence.chunk_plan(pack.ends), inputs_for(len(pack.ids))
    with Operators() as operators:
        on_the_tree(plan, *inputs, spare_bytes=spare_bytes).sum().backward()
    assert operators.names.count("linalg_solve_triangular") == solves
    assert not [name for name in operators.names if name.startswith(("index_add", "index_put"))]


def test_the_estimate_of_the_kept_activations_is_within_a_fifth():
    rows = [[image] * 250 + [10 + question] * 20 for image in range(3) for question in range(6)]
    pack = pack_of(rows)
    plan = recurrence.chunk_plan(pack.ends)
    q, k, v = torch.zeros(3, len(pack.ids), 2, 128, requires_grad=True)
    log_decay, beta = torch.zeros(2, len(pack.ids), 2, requires_grad=True)

    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        recurrence.in_chunks(q, k, v, log_decay, beta, plan)
    assert recurrence.activation_bytes(k, v, plan) == pytest.approx(sum(kept.values()), rel=0.2)

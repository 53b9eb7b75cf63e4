"""Choosing keys and attending to them, against one dense masked softmax for each sequence."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_moe.engines.builtin.caches import Caches
from nemo_rl_moe.engines.builtin.sequence import Chunk, Prefix, Sequence
from nemo_rl_moe.mcore import contexts as contexts_module
from nemo_rl_moe.mcore import sparse
from nemo_rl_moe.mcore.contexts import SpanContexts
from nemo_rl_moe.mcore.indexer import Indexer
from nemo_rl_moe.mcore.spans import AttentionOptions, Span
from nemo_rl_moe.spec.capacity import Capacity

CPU, ONE_RANK = torch.device("cpu"), SimpleNamespace(tensor_model_parallel_size=1, num_layers=1)
# A prompt with two branches, of which the second forks again, and then a lone sequence.
PROMPT, FIRST, SECOND, THIRD, LONE = map(range, (0, 21, 40, 46, 63), (21, 40, 46, 63, 70))
PATHS = [(PROMPT,), (PROMPT, FIRST), (PROMPT, SECOND), (PROMPT, SECOND, THIRD), (LONE,)]
TOKENS = 70


def span_contexts(paths, device=CPU):
    spans = [Span(path[-1], path) for path in paths]
    return SpanContexts(spans, np.arange(paths[-1][-1].stop), device)


def histories():
    """For each token, the rows of its sequence up to its own."""
    for path in PATHS:
        rows = [row for run in path for row in run]
        yield from (rows[: rows.index(row) + 1] for row in path[-1])


def whole_numbers(*shape):
    """Their products are exact, and many are tied."""
    return torch.randint(-2, 3, shape).float()


def best_entries(query, keys, weights, top, every):
    for token, rows in enumerate(histories()):
        scores = weights[token] @ (query[token] @ keys[rows[every - 1 :: every], 0].T).relu()
        best = sorted(scores.sort(descending=True, stable=True).indices[:top].tolist())
        yield best + [-1] * (top - len(best))


def dense(query, key, value, sinks, chosen):
    visible = torch.zeros(TOKENS, TOKENS, dtype=torch.bool)
    for token, rows in enumerate(histories()):
        visible[token, [rows[at] for at in chosen[token].tolist() if at >= 0]] = True
    key, value = (x.repeat_interleave(2, dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~visible, -torch.inf) * 0.3
    scores = torch.cat([scores, sinks[:, None, None].expand(-1, TOKENS, 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], value)


@pytest.fixture(params=[300, 2**22], ids=["small_tiles", "large_tiles"])
def tiled(request, monkeypatch):
    torch.manual_seed(0)
    for module in (contexts_module, sparse):
        monkeypatch.setattr(module, "tile_elements", lambda _: request.param)


@pytest.mark.parametrize("every", [1, 4])
def test_the_best_entries_are_chosen_and_the_earlier_wins_a_tie(tiled, every):
    inputs = whole_numbers(TOKENS, 2, 4), whole_numbers(TOKENS, 1, 4), whole_numbers(TOKENS, 2)
    chosen = Indexer(ONE_RANK, 1, 5, every).choose(span_contexts(PATHS), *inputs)
    assert chosen.tolist() == list(best_entries(*inputs, 5, every))


@pytest.mark.parametrize("gathers", [False, True])
def test_attention_to_chosen_keys_has_the_dense_gradients(tiled, gathers):
    contexts = span_contexts(PATHS)
    scored = torch.randn(TOKENS, 2, 4), torch.randn(TOKENS, 1, 4)
    chosen = Indexer(ONE_RANK, 1, 6).choose(contexts, *scored)
    shapes = (TOKENS, 4, 16), (TOKENS, 2, 16), (TOKENS, 2, 8), (4,)
    query, key, value, sinks = inputs = [torch.randn(s, requires_grad=True) for s in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    scoring = AttentionOptions(0.3, sinks=sinks, chosen=chosen)
    if gathers:
        halves = [sparse.Source(key, value, rows) for rows in contexts.rows(chosen).chunk(2, 1)]
        found = sparse.attend_to_rows(query, halves, scoring)
    else:
        found = sparse.attend_to_positions(contexts, query, key, value, scoring)
    expected = dense(*exact, chosen)
    for output in (found, expected):
        output.square().sum().backward()
    pairs = [(found, expected), *((x.grad, y.grad) for x, y in zip(inputs, exact, strict=True))]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.double(), theirs, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(("block_size", "every"), [(1, 1), (4, 1), (16, 4), (2, 4)])
def test_the_engine_s_pages_give_what_training_s_spans_give(tiled, block_size, every):
    scored = torch.randn(TOKENS, 2, 4), torch.randn(TOKENS, 1, 4)
    inputs = torch.randn(TOKENS, 4, 16), torch.randn(TOKENS, 2, 16), torch.randn(TOKENS, 2, 8)
    indexer, sinks = Indexer(ONE_RANK, 1, 3, every), torch.randn(4)
    chosen = indexer.choose(span_contexts(PATHS), *scored)
    positions = chosen.clamp(min=0)[:, :1]  # any will do, but each token needs one
    expected = dense(*inputs, sinks, positions)

    capacity = Capacity(block_size, 80)
    caches, free = Caches(capacity, CPU), torch.randperm(80).tolist()
    caches.pages.hold(80)
    prefix = Prefix(0, np.zeros(len(PROMPT)))
    first, second = (Sequence(prefix, 0, np.zeros(9), tokens=[0] * n) for n in (19, 23))
    for owner in (prefix, first, second):
        owner.blocks += [free.pop() for _ in range(capacity.blocks_for(len(owner.tokens)))]
    passes = [
        (caches.prefill([Chunk(prefix, PROMPT), Chunk(prefix, range(18), first)]), range(39)),
        (caches.prefill([Chunk(prefix, range(22), second)]), range(40, 62)),
        (caches.decode([first, second]), [39, 62]),
    ]
    for backend, tokens in passes:
        rows = [*tokens, 0]  # with one of padding
        contexts = backend.contexts(len(rows))
        own = indexer.choose(contexts, scored[0][rows], contexts.keep(0, scored[1][rows], every))
        assert own.tolist() == [*chosen[rows[:-1]].tolist(), [-1] * 3]
        scoring = AttentionOptions(0.3, sinks=sinks, chosen=positions[rows])
        found = backend.attend(0, *(x[rows] for x in inputs), scoring)
        torch.testing.assert_close(found[:-1], expected[rows[:-1]])
        assert found.isfinite().all()


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, torch.Tensor):
                stored = each.untyped_storage().nbytes() // each.element_size()
                self.elements = max(self.elements, stored)
        return result


@pytest.mark.rotating
def test_memory_follows_the_chosen_keys_and_not_the_square_of_the_length():
    def measured(length):
        contexts, saved = span_contexts([(range(length),)]), []
        inputs = [torch.randn(length, 1, 8, requires_grad=True) for _ in range(3)]
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.nbytes) or x, lambda x: x
        )
        with LargestTensor() as largest:
            with hooks:
                chosen = Indexer(ONE_RANK, 1, 16).choose(contexts, *inputs[:2])
                scoring = AttentionOptions(1.0, chosen=chosen)
                output = sparse.attend_to_positions(contexts, *inputs, scoring)
            output.sum().backward()
        return largest.elements, sum(saved)

    for length in (4096, 8192):
        largest, saved = measured(length)
        assert largest < 1.01 * 2**22 < length**2 / 3
        assert saved == 3 * length * 8 * 4  # the queries, keys and values alone

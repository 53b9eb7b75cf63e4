"""Count the bytes that a recipe's weight update sends over its busiest link, and the time implied.

This is a model, and nothing is timed. The schedule is the one that a run would make. What each rank
holds and loads is derived from the layouts, and the links have the speeds that `plan` assumes.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nemo_rl_moe.checks.check import require_runnable
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.engines.vllm.spec import VllmSpec, padded_vocabulary
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.fp8 import BLOCK, SCALES
from nemo_rl_moe.models.mixers import GroupedQueryAttention
from nemo_rl_moe.models.tensors import EMBEDDING, HEAD, layer_prefix
from nemo_rl_moe.models.weights import Linear
from nemo_rl_moe.planner.hardware import Device, find_device
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.transfer.buckets import Box, TensorInfo, as_sent, tensors_of, transform_of
from nemo_rl_moe.transfer.schedule import Boxes, Offer, Route, Scheduler, Want

FINAL_NORM = "model.norm.weight"


def _share(size: int, rank: int, ranks: int, padded: int = 0) -> range:
    each = (padded or size) // ranks
    return range(size)[rank * each : (rank + 1) * each]


def _stage(sizes: list[int], stage: int) -> range:
    return range(sum(sizes[:stage]), sum(sizes[: stage + 1]))


def _ends(spec: PolicySpec, stage: int, stages: int) -> list[str]:
    last = [FINAL_NORM, EMBEDDING if spec.model.tied_embeddings else HEAD]
    return list(dict.fromkeys([EMBEDDING] * (stage == 0) + last * (stage == stages - 1)))


def _layers(
    resolved: ResolvedConfig, spec: PolicySpec, sizes: list[int], stage: int
) -> Iterator[tuple[str, Any]]:
    """A stage's layers, with their prefixes. The last stage also has the drafter's blocks."""
    yield from ((layer_prefix(index), resolved.layers[index]) for index in _stage(sizes, stage))
    if spec.engine.drafts and stage == len(sizes) - 1:
        yield from zip(spec.model.mtp.prefixes(0), spec.model.mtp_blocks(spec.fields), strict=True)


def _of_the_drafter(spec: PolicySpec, is_last_stage: bool) -> dict[str, Box]:
    """The drafter's weights outside its blocks, which every rank of the last stage has whole."""
    if not (spec.engine.drafts and is_last_stage):
        return {}
    weights = spec.model.mtp.weights(0, spec.fields.hidden_size)
    return {weight.hf_name: tuple(map(range, weight.shape)) for weight in weights}


def held_by(resolved: ResolvedConfig, spec: PolicySpec, rank: int) -> Iterator[tuple[str, Box]]:
    """The parts that a rank of the policy holds."""
    layout, hidden, vocabulary = spec.layout, range(spec.fields.hidden_size), spec.model.vocab_size
    stage, place = divmod(rank, layout.ranks // layout.pp)
    rows = _share(vocabulary, place % layout.tp, layout.tp, vocabulary + -vocabulary % layout.tp)
    for name in _ends(spec, stage, layout.pp):
        yield name, (hidden,) if name == FINAL_NORM else (rows, hidden)
    yield from _of_the_drafter(spec, stage == layout.pp - 1).items()
    for prefix, layer in _layers(resolved, spec, resolved.stages or [], stage):
        for weight in (*layer.replicated, *layer.per_head):
            yield prefix + weight.hf_name, tuple(map(range, weight.shape))
        for linear in layer.linears:
            ranks = layout.etp if linear.experts else layout.tp
            columns = range(linear.columns)[linear.local_columns(place % ranks, ranks)]
            experts = _share(linear.experts, place // layout.etp % layout.ep, layout.ep) or [0]
            for expert in experts:
                for template, start, stop in linear.local_rows(place % ranks, ranks):
                    module = prefix + template.format(expert=expert)
                    yield f"{module}.weight", (range(start, stop), columns)
                    if linear.bias:
                        yield f"{module}.bias", (range(start, stop),)


def loaded_by(resolved: ResolvedConfig, spec: PolicySpec, rank: int) -> dict[str, Box]:
    """The slices that a rank of a vLLM replica loads. Any tensor that it lacks is left out."""
    assert isinstance(spec.engine, VllmSpec)
    layout, hidden, vocabulary = spec.engine.layout, spec.fields.hidden_size, spec.model.vocab_size
    tp_rank, stage = rank % layout.tp, rank // layout.tp % layout.pp
    ep_rank = rank // layout.engine_size * layout.tp + tp_rank
    rows = _share(vocabulary, tp_rank, layout.tp, padded_vocabulary(vocabulary))
    boxes: dict[str, Box] = {
        name: (range(hidden),) if name == FINAL_NORM else (rows, range(hidden))
        for name in _ends(spec, stage, layout.pp)
    }
    boxes |= _of_the_drafter(spec, stage == layout.pp - 1)
    for prefix, layer in _layers(resolved, spec, layout.stages(len(resolved.layers)), stage):
        for weight in (*layer.replicated, *layer.per_head):
            boxes[prefix + weight.hf_name] = tuple(map(range, weight.shape))
        for linear in layer.linears:
            is_spread = linear.experts and layout.ep > 1
            is_copied = ".shared_experts." in linear.name and layout.copies_shared_experts
            own = _share(linear.experts, ep_rank, layout.ep) if is_spread else None
            for name, shape in linear.hf_shapes():
                if own is not None and int(name.split(".")[-3]) not in own:
                    continue
                ranks = 1 if is_spread or is_copied else layout.tp
                if (
                    isinstance(layer.mixer, GroupedQueryAttention)
                    and name.split(".")[-2][0] in "kv"
                ):
                    ranks = min(ranks, layer.mixer.kv_heads)  # several ranks share a KV head
                boxes[prefix + name] = _split(linear, shape, tp_rank * ranks // layout.tp, ranks)
    return boxes


def _split(linear: Linear, shape: tuple[int, ...], rank: int, ranks: int) -> Box:
    axis = {"out": 0, "in": 1, None: None}[linear.split]
    return tuple(_share(n, rank, ranks) if at == axis else range(n) for at, n in enumerate(shape))


def _wanted(sent: list[TensorInfo], boxes: dict[str, Box]) -> Boxes:
    def of(name: str) -> Box | None:
        box = boxes.get(name.removesuffix(SCALES))
        if box and name.endswith(SCALES):
            return tuple(range(each.start // BLOCK, -(-each.stop // BLOCK)) for each in box)
        return box

    return tuple(of(info.name) for info in sent)


def _traffic(route: Route, nodes: list[str]) -> np.ndarray:
    """Bytes as [inside a node or between nodes, out or in, rank]."""
    traffic = np.zeros((2, 2, len(nodes)), np.int64)
    for source, target, _, size in (*route.gathers, *route.sends):
        if source != target:
            traffic[int(nodes[source] != nodes[target]), [0, 1], [source, target]] += size
    return traffic


def count(resolved: ResolvedConfig, device: Device) -> dict[str, float]:
    require_runnable(resolved)
    if resolved.source is None:
        raise InputError("The model's shape is unknown. Set policy.model_name to its folder.")
    spec = PolicySpec.of(resolved, None, None, frozenset())
    if not (spec.algorithm.generates and isinstance(spec.engine, VllmSpec)):
        raise InputError("This counts the weights that go to vLLM, and the recipe sends it none.")
    if resolved.fields.moe_shard_expert_weights:
        raise InputError("This does not model policy.megatron_cfg.moe_shard_expert_weights.")
    spec = replace(spec, engine=replace(spec.engine, unmerged=frozenset()))
    tensors, transform = tensors_of(spec), transform_of(spec)
    sent, size = as_sent(tensors, transform), spec.engine.layout.replica_size
    per_node, first = spec.settings["cluster"]["gpus_per_node"], spec.layout.ranks
    offers = [Offer(str(r // per_node), list(held_by(resolved, spec, r))) for r in range(first)]
    replica = [_wanted(sent, loaded_by(resolved, spec, rank)) for rank in range(size)]
    offset = 0 if spec.engine.colocated else first
    wants = [
        Want(str((offset + rank) // per_node), replica[rank % size])
        for rank in range(spec.engine.layout.ranks)
    ]
    scheduler = Scheduler(tensors, transform, offers, wants, spec.engine.colocated)
    schedule = scheduler.schedule(spec.bucket_bytes)
    by_route = [_traffic(route, scheduler.nodes) for route in schedule.routes]
    by_round = np.array([sum(by_route[route] for _, route in each) for each in schedule.rounds])
    speeds = np.array([device.inside_node, device.between_nodes])
    busiest = by_round.sum(0).max(axis=(1, 2))
    return {
        "weights_gb": sum(info.bytes_in(info.whole) for info in sent) / 1e9,
        "busiest_link_inside_a_node_gb": busiest[0] / 1e9,
        "busiest_link_between_nodes_gb": busiest[1] / 1e9,
        "seconds_of_the_busiest_link": (busiest / speeds).max(),
        "rounds": len(schedule.rounds),
        "seconds_if_each_round_waits_for_its_busiest_link": (
            (by_round.max(axis=(2, 3)) / speeds).max(axis=1).sum()
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--gpu", default="h100")
    options = parser.parse_intermixed_args()
    try:
        resolved = ResolvedConfig.of(read_recipe(options.recipe, options.overrides))
        found = count(resolved, find_device(options.gpu))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(json.dumps({name: round(value, 3) for name, value in found.items()}, indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Search for what fits: the cheapest layouts, the smallest cluster, and the best splits.

A split divides a cluster between training and generation, where both work at the same time.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from typing import Any

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.config.inactive import COLOCATED, ENGINE, RESOURCES
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.cost import step_seconds, total_seconds, training_seconds
from nemo_rl_moe.planner.hardware import Device
from nemo_rl_moe.planner.memory import RUNTIME, Stage, estimate, resting, telling_stages, whole_gpu
from nemo_rl_moe.planner.parameters import Counts, model_counts
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.engine import ENGINE_FIELDS
from nemo_rl_moe.spec.layout import (
    ENDS,
    FIELDS,
    Layout,
    Placement,
    Pool,
    divisors,
    even_split,
    stage_sizes,
)
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.spec.switches import in_force

MOST_NODES = 1024
_MOST_CP, _CHUNK = 8, 1024
_TRIED_FOR_EACH_SIZE = 12  # layouts for each cluster size, from the lowest `at_rest` upward
_FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


@dataclass(frozen=True)
class Proposal:
    layout: Layout
    overrides: list[str]
    peak_bytes: int
    seconds: dict[str, float]


def obstacles(resolved: ResolvedConfig) -> list[Finding]:
    """What `check` would refuse, ignoring the data, which may only exist on the cluster."""
    return [finding for finding in check(resolved, with_the_data=False) if finding.blocks]


class Search:
    """Varies the policy's five parallel sizes, and leaves the engine and the roles as they are.

    A `lean` variant also recomputes whole layers and chunks the logits.
    """

    def __init__(
        self, resolved: ResolvedConfig, case: Case, device: Device, host_memory: int | None
    ) -> None:
        self.resolved, self.case, self.device, self.host_memory = (
            resolved,
            case,
            device,
            host_memory,
        )
        self.per_node, self.whole = resolved.placement.policy.per_node, model_counts(case)
        self.engine = case.generation.stages(device.memory)
        self.roles = {name: estimate(role) for name, role in case.roles.items()}  # each by itself
        # Where others have GPUs of the policy's only node, more nodes would change their share too.
        placement, nodes = resolved.placement, resolved.get("cluster.num_nodes")
        engine_shares_the_node = bool(case.non_colocated) and resolved.left_by_roles.nodes == 1
        self.splits_a_node = engine_shares_the_node or bool(placement.roles and nodes == 1)
        self.engine_nodes = resolved.left_by_roles.nodes - placement.policy.nodes
        self.other_nodes = nodes - placement.policy.nodes
        policy = case.settings["policy"]
        self.chunks = (
            not policy["logprob_chunk_size"] and policy["max_total_sequence_length"] > _CHUNK
        )
        self.recomputes = resolved.fields.recompute_granularity != "full"
        self.lean_settings: Any = {
            **case.settings,
            "policy": {**policy, "logprob_chunk_size": _CHUNK},
        }
        self.splits = {
            size: even_split(len(case.layers), size) for size in range(1, len(case.layers) + 1)
        }

    def layouts(self, ranks: int) -> Iterator[Layout]:
        fields = self.resolved.fields
        kv_heads, experts = self.resolved.model.kv_head_counts(fields), fields.num_moe_experts or 1
        widths = [
            fields.num_attention_heads,
            fields.moe_shared_expert_intermediate_size or 0,
            self.per_node,
        ]
        if not all(kind.spec.is_moe for kind in self.case.layers):
            widths.append(fields.ffn_hidden_size)
        tps = [
            tp
            for tp in divisors(math.gcd(*widths))
            if all(n % tp == 0 or tp % n == 0 for n in kv_heads)
        ]
        for pp in divisors(ranks, len(self.case.layers)):
            stage = ranks // pp
            eps, cps = divisors(math.gcd(stage, experts)), divisors(stage, _MOST_CP)
            for tp, cp, ep in product(tps, cps, eps):
                for etp in {1, tp} if experts > 1 and fields.moe_ffn_hidden_size % tp == 0 else {1}:
                    if stage % (tp * cp) == 0 and stage % (ep * etp) == 0:
                        yield Layout(ranks, tp, cp, pp, ep, etp)

    def _changes(self, layout: Layout) -> dict[str, Any]:
        sizes = {name: getattr(layout, short) for short, name in FIELDS.items()}
        return (
            sizes
            | {"sequence_parallel": layout.tp > 1}
            | dict(zip(ENDS, self.splits[layout.pp], strict=True))
        )

    def variant(self, layout: Layout, lean: bool) -> Case:
        fields = self.resolved.fields.changed(
            self._changes(layout) | (_FULL if lean and self.recomputes else {})
        )
        stages = stage_sizes(len(self.case.layers), layout.pp, *self.splits[layout.pp]) or []
        settings = self.lean_settings if lean and self.chunks else self.case.settings
        guests = {
            name: replace(role, layout=replace(role.layout, ranks=layout.ranks))
            for name, role in self.case.guests.items()
        }
        return replace(
            self.case,
            settings=settings,
            fields=in_force(fields, layout),
            layout=layout,
            stages=stages,
            roles=self.case.roles | guests,
        )

    def overrides(self, layout: Layout, lean: bool) -> list[str]:
        changes = self._changes(layout).items()
        # An ETP that is not stated would follow a new TP.
        always = {
            FIELDS["ep"],
            *([] if self.resolved.stated(f"{CFG}.{FIELDS['etp']}") else [FIELDS["etp"]]),
        }
        values = {
            f"{CFG}.{name}": value
            for name, value in changes
            if name in always or value != self.resolved.fields.values[name]
        }
        if layout.ranks != self.resolved.layout.ranks:
            values = {"cluster.num_nodes": self.nodes(layout)} | values
        if engine := self.resolved.engine_config:  # keep the engine from inheriting the new sizes
            values |= {
                f"{ENGINE}.{name}": engine.fields.values[name]
                for name in ENGINE_FIELDS
                if engine.fields.values[name] not in (None, self._changes(layout)[name])
                and not self.resolved.stated(f"{ENGINE}.{name}")
            }
        if lean and self.recomputes:
            values[f"{CFG}.activation_checkpointing"] = True
            if self.resolved.stated(f"{CFG}.recompute_granularity"):
                values[f"{CFG}.recompute_granularity"] = "full"
        if lean and self.chunks:
            values["policy.logprob_chunk_size"] = _CHUNK
        spell = self.resolved.recipe.spell
        return [f"{spell(key)}={show(value)}" for key, value in values.items()]

    def at_rest(self, layout: Layout) -> float:
        """A quick lower bound on the peak: an even share of the weights and what trains them."""
        whole = self.whole
        dense = layout.tp * layout.pp
        expert = layout.ep * layout.etp * layout.pp
        if self.resolved.fields.moe_shard_expert_weights:
            expert *= layout.edp
        share = Counts(
            *(
                count // parts
                for count, parts in zip(whole, (*(dense, expert) * 2, expert), strict=True)
            )
        )
        return sum(
            resting(replace(self.case, layout=layout, fields=self.resolved.fields), share)[
                0
            ].values()
        )

    def nodes(self, layout: Layout) -> int:
        """The number of nodes in a cluster where the policy has this layout."""
        return layout.ranks // self.per_node + self.other_nodes

    def host_bytes(self, stage: Stage) -> int:
        """The RAM used on the fullest node, if each of the policy's ranks is like `stage`."""
        policy = stage.host_peak * self.per_node
        if not self.engine or self.case.engine_sleeps:
            return policy
        engine = max(each.host_peak for each in self.engine)
        engine *= self.resolved.placement.generation.per_node
        return max(policy, engine) if self.engine_nodes else policy + engine

    def holds(self, stage: Stage) -> bool:
        return stage.peak <= self.device.memory and self.host_bytes(stage) <= (
            self.host_memory or math.inf
        )

    @cached_property
    def engine_fits(self) -> bool:
        """Whether the engine fits by itself. If not, no layout of the policy helps."""
        return not self.case.generation.too_little_memory(self.device.memory) and all(
            stage.peak <= self.device.memory for stage in self.engine
        )

    def role_fits(self, name: str) -> bool:
        """Whether a role fits on a GPU by itself. If not, no layout of the policy helps."""
        return all(stage.peak <= self.device.memory for stage in self.roles[name])

    @property
    def others_fit(self) -> bool:
        return self.engine_fits and all(map(self.role_fits, self.roles))

    def _fitting(self, options: Iterable[tuple[Case, bool]]) -> Iterator[Proposal]:
        """Yield the options that fit in memory and pass `check`, in the order given."""
        for case, lean in options:
            if not case.generation.suits_the_policy(self.resolved.longest_episode):
                continue
            if not all(role.layout.divides_its_ranks for role in case.guests.values()):
                continue
            peaks = []
            for index in telling_stages(case):
                if not self.holds(stage := whole_gpu(case, index, self.engine)):
                    break
                peaks.append(stage.peak)
            else:
                overrides = self.overrides(case.layout, lean)
                if not obstacles(ResolvedConfig.of(self.resolved.recipe.with_overrides(overrides))):
                    yield Proposal(
                        case.layout,
                        overrides,
                        max(peaks),
                        step_seconds(case, self.whole, self.device),
                    )

    def best(self, count: int) -> list[Proposal]:
        """The fastest layouts that fit the recipe's cluster, each lean only if it must be."""
        if not self.others_fit:
            return []
        layouts = [
            each
            for each in self.layouts(self.resolved.layout.ranks)
            if self.at_rest(each) <= self.device.memory
        ]
        leans = (False, True) if self.recomputes or self.chunks else (False,)
        options = [(self.variant(layout, lean), lean) for layout in layouts for lean in leans]
        options.sort(
            key=lambda option: sum(step_seconds(option[0], self.whole, self.device).values())
        )
        found: dict[Layout, Proposal] = {}
        for proposal in islice(
            self._fitting(option for option in options if option[0].layout not in found), count
        ):
            found[proposal.layout] = proposal
        return list(found.values())

    def leanest(self, ranks: int) -> list[Layout]:
        """The layouts with the least resting memory. Ties go to those that split activations."""
        sized = [
            (self.at_rest(layout), -layout.cp, layout.etp, index, layout)
            for index, layout in enumerate(self.layouts(ranks))
        ]
        return [layout for *_, layout in sorted(sized)[:_TRIED_FOR_EACH_SIZE]]

    def fewest_nodes(self, known: Proposal | None) -> Proposal | None:
        """Find the smallest cluster that fits. `known` is a proposal for the recipe's own."""
        if self.splits_a_node or not self.others_fit:
            return known

        def on(nodes: int) -> Proposal | None:
            return next(
                self._fitting(
                    (self.variant(each, True), True) for each in self.leanest(nodes * self.per_node)
                ),
                None,
            )

        once = resting(replace(self.case, layout=Layout(1)), self.whole)[0]
        room = (self.device.memory - once.pop(RUNTIME)) * self.per_node
        least = math.ceil(sum(once.values()) / room) if room > 0 else MOST_NODES + 1
        doublings = (2**power for power in range(MOST_NODES.bit_length()) if 2**power >= least)
        if (enough := known or next(filter(None, map(on, doublings)), None)) is None:
            return None
        return next(
            filter(None, map(on, range(least, enough.layout.ranks // self.per_node))), enough
        )


_PROPOSED = 3
_COMPARED, _MOST_TRIED = 5, 16  # splits that fit, and splits in all; each costs a search


@dataclass(frozen=True)
class Split:
    placement: Placement
    engine_layout: str
    proposal: Proposal  # the policy's best layout there; its overrides and peak cover both sides


def propose_splits(
    resolved: ResolvedConfig, case: Case, device: Device, host_memory: int | None
) -> list[Split]:
    """The fastest splits on which both sides start and fit. The engine keeps its parallel sizes.

    `case` describes the recipe, in a layout that can start.
    """
    tried = _by_promise(resolved, case, device)[:_MOST_TRIED]
    found = (_fitted(resolved, case, placement, device, host_memory) for placement in tried)
    splits = list(islice(filter(None, found), _COMPARED))
    if resolved.placement.non_colocated and all(
        split.placement != resolved.placement for split in splits
    ):
        splits += filter(None, [_fitted(resolved, case, resolved.placement, device, host_memory)])
    splits.sort(key=lambda split: _slower_side_first(split.proposal.seconds))
    return splits[:_PROPOSED]


def _slower_side_first(seconds: dict[str, float]) -> tuple[float, float]:
    return total_seconds(seconds, overlapped=True), total_seconds(seconds, overlapped=False)


def _placements(resolved: ResolvedConfig) -> list[Placement]:
    """Every split of the cluster. Generation takes whole nodes, or some GPUs of the only node."""
    whole = resolved.left_by_roles
    engines = [Pool(taken, whole.per_node) for taken in range(1, whole.nodes)]
    if whole.nodes == 1:
        engines = [Pool(1, taken) for taken in range(1, whole.per_node)]
    return [Placement(whole.without([each]), each, resolved.placement.roles) for each in engines]


def _by_promise(resolved: ResolvedConfig, case: Case, device: Device) -> list[Placement]:
    """The splits that the engine can start on, fastest first if training scales linearly."""
    if not (placements := _placements(resolved)):
        return []
    whole = model_counts(case)
    gpu_seconds = training_seconds(step_seconds(case, whole, device)) * case.layout.ranks
    moved = case if case.non_colocated else _moved(resolved, case, placements[0])[1]
    seconds = {
        placement: {
            "generation": resized.generation.seconds(whole, device),
            "training": gpu_seconds / placement.policy.ranks,
        }
        for placement in placements
        if (resized := moved.generation.moved_to(placement.generation))
    }
    return sorted(seconds, key=lambda placement: _slower_side_first(seconds[placement]))


def _overrides(resolved: ResolvedConfig, placement: Placement) -> list[str]:
    pool = placement.generation
    return [
        *([f"{COLOCATED}=false"] if resolved.get(COLOCATED) else []),
        f"{RESOURCES}.num_nodes={pool.nodes}",
        f"{RESOURCES}.gpus_per_node={pool.per_node}",
    ]


def _moved(
    resolved: ResolvedConfig, case: Case, placement: Placement
) -> tuple[ResolvedConfig, Case]:
    """The recipe in another placement, where the policy's layout may not be able to start."""
    moved = ResolvedConfig.of(resolved.recipe.with_overrides(_overrides(resolved, placement)))
    return moved, Case.of(moved, case.prompt, case.completion, case.imbalance)


def _fitted(
    resolved: ResolvedConfig,
    case: Case,
    placement: Placement,
    device: Device,
    host_memory: int | None,
) -> Split | None:
    """The best layout for a split, or None if no layout both fits and passes `check`."""
    moved, moved_case = _moved(resolved, case, placement)
    if not all(role.layout.divides_its_ranks for role in moved_case.guests.values()):
        return None
    search = Search(moved, moved_case, device, host_memory)
    if not (best := search.best(1)):
        return None
    proposal = replace(
        best[0],
        overrides=[*_overrides(resolved, placement), *best[0].overrides],
        peak_bytes=max(best[0].peak_bytes, *(stage.peak for stage in search.engine)),
    )
    return Split(placement, str(search.case.generation.layout), proposal)

"""The built-in engine's memory and time, for the planner."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from nemo_rl_moe.config.inactive import ENGINE
from nemo_rl_moe.models.layers import head_widths
from nemo_rl_moe.planner import cost, memory
from nemo_rl_moe.planner.activations import PassMemory
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.engine import EngineEstimate
from nemo_rl_moe.planner.hardware import Device
from nemo_rl_moe.planner.memory import BUCKET, GENERATION, RUNTIME, TRANSFER, Stage, summed
from nemo_rl_moe.planner.parameters import Counts, stage_counts
from nemo_rl_moe.spec.batching import completion_room
from nemo_rl_moe.spec.capacity import Capacity, Demand, cache_budget, doubled
from nemo_rl_moe.spec.layout import Pool

# For each logit: itself, its log-probability and probability, and a float64 running sum.
_SAMPLING_BYTES = 24
_FP8_COPY = "weights rounded to FP8"
_STATE_COPIES = 4  # of one layer's states, while it decodes


@dataclass(frozen=True)
class Cache:
    """One replica's KV cache, at its fullest."""

    block_size: int
    tokens: int  # allocated
    held: int  # the allocated tokens that are in use
    slots: int  # allocated
    sequences_at_first: int  # that run at once, while they are short
    sequences_at_last: int


class BuiltInEstimate(EngineEstimate):
    remedies: ClassVar = {
        "weights": f"larger parallel sizes under {ENGINE}",
        _FP8_COPY: f"no {ENGINE}.precision, or larger parallel sizes",
        "logits": f"a lower {ENGINE}.max_tokens, or more ranks for generation",
        "workspace": f"a lower {ENGINE}.max_tokens, or more ranks for generation",
    }

    def __init__(self, case: Case) -> None:
        self.own = case.engine_case or case  # in the layout that generates
        super().__init__(case, self.own.layout.replicas)
        self.layout = self.own.layout

    def stages(self, gpu_bytes: int) -> list[Stage]:
        return list(map(self._stage, range(len(self.own.stages)))) if self.case.engine_case else []

    def _stage(self, stage: int) -> Stage:
        own, parameters = self.own, stage_counts(self.own, stage).held
        runtime = memory.CPU_PROCESS if own.on_cpu else memory.CUDA_RUNTIME
        resting = {"weights": parameters * own.width, RUNTIME: runtime}
        device = {
            GENERATION: summed(resting, self.generation_terms(stage)),
            TRANSFER: summed(resting, {BUCKET: self.case.bucket}),
        }
        last = memory.whole_tensors(own, parameters) * self.case.sends_changes_only
        process = summed({RUNTIME: memory.CUDA_PROCESS, memory.LAST_UPDATE: last})
        host = {} if own.on_cpu else dict.fromkeys(device, process)
        return Stage(own.stages[stage], parameters, 0, device, host)

    def whole_gpu(self, policy: Stage, own: list[Stage]) -> Stage:
        """Add the copy on which a colocated engine emulates FP8. It has the policy's type."""
        if not (self.case.generates and self.case.engine.fp8):
            return policy
        device = {
            phase: terms | {_FP8_COPY: terms["weights"]} for phase, terms in policy.device.items()
        }
        return replace(policy, device=device)

    def sequences_at_once(self, gpu_bytes: int) -> int:
        return self.cache.sequences_at_last

    def moved_to(self, pool: Pool) -> Case | None:
        layout = replace(self.own.layout, ranks=pool.ranks)
        if any(pool.ranks % (size * layout.pp) for size in (layout.tp, layout.ep * layout.etp)):
            return None
        return replace(self.case, non_colocated=pool, engine_case=replace(self.own, layout=layout))

    def suits_the_policy(self, longest_episode: int) -> bool:
        needed = self.case.largest_cache_size.for_one_sequence(self.case.longest + longest_episode)
        return not self.case.generates or needed <= cache_budget(self.case.settings)

    @cached_property
    def cache(self) -> Cache:
        case, sequences = self.own, self.replica_sequences
        policy = case.settings["policy"]
        engine, group = policy["generation"]["mcore_generation_config"], min(case.group, sequences)
        limit = None if case.has_turns else policy["generation"]["max_new_tokens"]
        longest = completion_room(case.settings, case.prompt, limit or case.longest)
        demand = Demand(math.ceil(sequences / group), case.prompt, group, longest - 1)
        capacity = Capacity.of(cache_budget(case.settings), case.largest_cache_size, [demand])
        most = min(sequences, engine["max_tokens"])
        if capacity.slots:
            most = min(most, max(capacity.slots * group // (group + 1), 1))

        def fitting(own_tokens: int) -> tuple[int, int]:
            """How many sequences run at once with so many tokens each, and the blocks they hold."""
            each = capacity.needed(demand._replace(prompts=1, own_tokens=own_tokens)) / group
            count = max(min(most, int(capacity.blocks / each)), 1)
            return count, min(math.ceil(most * each), capacity.blocks)

        (at_first, _), (at_last, held) = fitting(1), fitting(case.completion - 1)
        size = capacity.block_size
        slots = doubled(at_first + math.ceil(at_first / group), capacity.slots)
        return Cache(size, capacity.allocated(held) * size, held * size, slots, at_first, at_last)

    def generation_terms(self, stage: int) -> dict[str, float]:
        """Generation's bytes: the cache, and the largest of prefill, attention and sampling."""
        case, cache, fields = self.own, self.cache, self.own.fields
        engine = case.settings["policy"]["generation"]["mcore_generation_config"]
        most = engine["max_tokens"]
        drafted = case.largest_cache_size.draft_tokens(case.settings)
        sequences, heads = (
            cache.sequences_at_first,
            case.fields.num_attention_heads / case.layout.tp,
        )
        tokens = max(
            min(math.ceil(sequences / case.group) * case.prompt, max(most, case.prompt)), sequences
        )
        rows = max(min(sequences * (1 + drafted), most), sequences)  # of a decoding pass
        everyones = rows * case.layout.ep * case.layout.etp  # which decoding gives each rank
        tokens = max(tokens, min(everyones, most))
        prefill = max(map(PassMemory(case, tokens, tokens).working, case.stage_kinds(stage)))
        # Each pair of a block and its reader has float32 scores and an output. A layer's values are
        # gathered.
        pairs = (cache.held + sequences * case.prompt) / cache.block_size * rows / sequences
        latent = fields.multi_latent_attention and fields.kv_lora_rank + fields.qk_pos_emb_head_dim
        by_layer = (mixer.head_widths[1] for mixer in case.model.options.attention_of_layer)
        widest = max(by_layer, default=head_widths(fields)[1])
        of_pair = heads * (cache.block_size * (4 + case.width) + 8 * (latent or widest))
        of_pair += heads * latent * case.width
        layers = [case.cache_size([kind]) for kind in case.stage_kinds(stage)]
        per_token, per_slot = map(max, zip(*layers, strict=True))
        paged = pairs * of_pair + cache.held * per_token / (1 if latent else 2) if per_token else 0
        if case.width == 2 and not case.on_cpu:  # flash decoding gathers keys and values together
            paged = max(paged, cache.held * per_token)
        attention = max(paged, _STATE_COPIES * sequences * per_slot)
        size = case.cache_size(case.stage_layers(stage))
        samples = stage == len(case.stages) - 1
        logits = rows * case.model.vocab_size * _SAMPLING_BYTES if samples else 0
        return {
            "KV cache": cache.tokens * size.per_token,
            "states and windows": cache.slots * size.per_slot,
            "workspace": max(prefill - logits, attention - logits, 0),
            "logits": logits,
        }

    def seconds(self, whole: Counts, device: Device) -> float:
        """Estimate a rollout's time. Each token reads every stage's weights and cache in turn."""
        case, cache = self.own, self.cache
        fields, layout = case.fields, case.layout
        layers = len(case.layers)
        per_node = case.settings["cluster"]["gpus_per_node"]
        groups = (layout.tp, layout.ep * layout.etp)
        waits = sum(4 * cost.WAIT_SECONDS[group <= per_node] for group in groups if group > 1)
        choices = cache.sequences_at_last * cost.topk(case, whole) * max(layout.ep / layout.tp, 1)
        touched = min(choices / (fields.num_moe_experts or 1), 1)
        read = whole.dense * case.width / layout.tp + cost.expert_bytes(case, whole) * touched
        size = case.cache_size(case.layers)
        read += cache.held / 2 * size.per_token + cache.sequences_at_last * size.per_slot
        token = read / device.bandwidth + layers * (cost.LAYER_SECONDS + waits)
        token += sum(
            cost.traffic(case, device, [cost.weight_gather(case, whole)])
        ) / cost.stage_share(case)
        rounds = math.ceil(self.replica_sequences / cache.sequences_at_last)
        return rounds * case.completion * token


ESTIMATE = BuiltInEstimate

"""A rank's bytes in each phase of a step, on its device and on its host."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nemo_rl_moe.planner.activations import (
    PassMemory,
    logits_at_peak,
    saved_by_head,
    saved_by_layers,
    saved_by_mtp,
)
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.hardware import GIB
from nemo_rl_moe.planner.parameters import (
    Counts,
    layer_counts,
    per_layer_table,
    stage_counts,
    vocabulary_rows,
)

Terms = dict[str, int]

RUNTIME, BUCKET, LAST_UPDATE = "runtime", "bucket", "last weight update"
GENERATION, TRANSFER = "generation", "transfer"  # the phases that an engine takes part in
FORWARD = "log-probabilities"  # a frozen model's only phase
_TRAINING_STATE = ("gradients", "optimizer")  # they make room for an engine or another model
# An allowance, not a measurement: the context, NCCL's buffers and the allocator's waste.
CUDA_RUNTIME = 4 * GIB
CPU_PROCESS = int(0.7 * GIB)
CUDA_PROCESS = 4 * GIB


@dataclass(frozen=True)
class Stage:
    """The estimated memory of one rank of a pipeline stage, by phase and term."""

    layers: int
    parameters: int
    trained: int
    device: dict[str, Terms]  # by phase
    host: dict[str, Terms]  # empty on the CPU, where the device is the host
    # The number of layers whose sharded experts stay gathered while the built-in engine runs.
    gathered_layers: int = 0

    @property
    def phase(self) -> str:
        """The phase that takes the most device memory."""
        return max(self.device, key=lambda phase: sum(self.device[phase].values()))

    @property
    def peak(self) -> int:
        return sum(self.device[self.phase].values())

    @property
    def host_peak(self) -> int:
        return max(sum(terms.values()) for terms in (self.host or self.device).values())


def owned(case: Case, counts: Counts) -> float:
    """The parameters that this rank's optimizer updates."""
    if not case.fields.optimizer.use_distributed_optimizer:
        return counts.trained
    copies = 1 if case.fields.moe_shard_expert_weights else case.layout.edp
    return counts.trained_dense / case.layout.replicas + counts.trained_expert / copies


def gradient_width(case: Case) -> int:
    return 4 if case.fields.ddp.grad_reduce_in_fp32 else case.width


def resting(case: Case, counts: Counts) -> tuple[dict[str, float], dict[str, float]]:
    """The bytes that are held in every phase, on the device and on the host."""
    fields = case.fields
    optimizer = case.settings["policy"]["megatron_cfg"]["optimizer"]
    mine = owned(case, counts)
    if fields.optimizer.optimizer == "adam":
        moments = mine * 8
    else:
        moments = mine * 4 if fields.optimizer.sgd_momentum else 0
    master_weights = mine * 4 if fields.bf16 else 0
    offloaded = 0.0
    if optimizer["optimizer_cpu_offload"]:
        offloaded = moments * optimizer["optimizer_offload_fraction"]
    has_reference = case.has_reference and not case.lora_rank
    device = {
        "weights": counts.held * case.width,
        "gradients": counts.trained * gradient_width(case),
        "optimizer": master_weights + moments - offloaded,
        RUNTIME: CPU_PROCESS if case.on_cpu else CUDA_RUNTIME,
    }
    host = {
        "reference": counts.trained * case.width if has_reference else 0,
        "optimizer": offloaded,
    }
    return device, host | {RUNTIME: 0 if case.on_cpu else CUDA_PROCESS}


def _largest_tensor(case: Case, stage: int) -> float:
    """Estimate the number of elements in the largest tensor that trains.

    That is a layer's first expert projection, or else a table or the output layer.
    """
    layers = [layer_counts(case, kind) for kind in case.stage_kinds(stage)]
    ngrams = [0 if case.lora_rank else each.table for each in layers]
    experts = [each.trained_expert - own for each, own in zip(layers, ngrams, strict=True)]
    has_a_table = stage == 0 or (stage == len(case.stages) - 1 and not case.model.scalar_head)
    table = vocabulary_rows(case) if has_a_table and not case.lora_rank else 0
    return max(
        table * case.fields.hidden_size,
        per_layer_table(case) / case.layout.tp if table and stage == 0 else 0,
        *ngrams,
        *(2 / 3 * (own or each.trained) for each, own in zip(layers, experts, strict=True)),
    )


def whole_tensors(case: Case, parameters: int) -> int:
    """At most the bytes of the tensors of which a rank with so many parameters holds a part."""
    return parameters * case.width * max(case.layout.tp, case.layout.etp)


def estimate_stage(case: Case, stage: int) -> Stage:
    counts, batch, settings = stage_counts(case, stage), case.microbatch, case.settings
    if not case.algorithm.trains:
        counts = counts._replace(trained_dense=0, trained_expert=0)
    device, host = resting(case, counts)
    mine = owned(case, counts)
    largest = _largest_tensor(case, stage)
    kept, recomputed = saved_by_layers(case, stage)
    head = passing = logits = mtp = mtp_passing = 0.0
    if stage == len(case.stages) - 1:
        head, passing = saved_by_head(case)
        logits = logits_at_peak(case)
        mtp, mtp_passing = saved_by_mtp(case)
    working = max(map(PassMemory(case, batch.tokens, batch.keys).working, case.stage_kinds(stage)))
    in_flight = min(len(case.stages) - stage, batch.count)
    float32_gradients = mine * 4 if gradient_width(case) == 2 else 0
    fetched_moments = min(largest, mine) * 8 if host["optimizer"] else 0
    # The messages that it sends; a tensor as it is transformed or assembled; and gathered parts.
    is_split = case.layout.tp * case.layout.etp > 1 or case.fields.moe_shard_expert_weights
    buckets = 3 if is_split else 2 if case.engine.fp8 else 1
    phases: dict[str, dict[str, float]] = {
        GENERATION: case.generation.generation_terms(stage) if case.generates else {},
        FORWARD: {"workspace": max(working - logits, 0), "logits": logits},
        # The logits are gone when the backward pass reaches the layers. Some weights' gradients, as
        # the embedding's, are formed whole before they are added to the buffer.
        "training": {
            "activations": kept * in_flight + mtp,
            "logits": head + passing,
            "workspace": max(recomputed + working - logits, mtp_passing - passing, 0)
            + largest * case.width,
        },
        "update": {"workspace": float32_gradients + fetched_moments},
        **({TRANSFER: {BUCKET: buckets * case.bucket}} if case.bucket else {}),
        "saving": {},
    }
    if case.as_role:
        del phases[GENERATION]
        phases = phases if case.algorithm.trains else {FORWARD: phases[FORWARD]}
    guests = {name: _Guest.of(name, role) for name, role in case.guests.items()}
    phases |= {name: guest.at_work for name, guest in guests.items()}
    for guest in guests.values():
        host |= guest.idle
    if case.sends_changes_only and not case.as_role:
        host[LAST_UPDATE] = whole_tensors(case, counts.held)
    at_rest = {phase: dict(device) for phase in phases}
    on_host = {phase: dict(host) for phase in phases}
    taking_turns = [*(() if case.on_cpu else guests), *(GENERATION, TRANSFER) * case.engine_sleeps]
    for phase in taking_turns:
        for name in _TRAINING_STATE:
            on_host[phase][name] = host.get(name, 0) + at_rest[phase].pop(name)
    if settings["checkpointing"]["enabled"] and case.algorithm.trains:
        moments = {"adam": 8, "sgd": 4}[case.fields.optimizer.optimizer]
        copy = mine * (4 + moments if settings["checkpointing"]["save_optimizer"] else case.width)
        for phase in phases if settings["checkpointing"]["async_save"] else ("saving",):
            on_host[phase]["checkpoint"] = copy
    on_device = {
        phase: summed(at_rest[phase], terms, on_host[phase] if case.on_cpu else {})
        for phase, terms in phases.items()
    }
    layer_bytes, held = _gathered_for_generation(case, stage, on_device)
    if held:
        on_device[GENERATION] |= summed({"gathered experts": layer_bytes * held})
    hosted = {} if case.on_cpu else {phase: summed(terms) for phase, terms in on_host.items()}
    return Stage(case.stages[stage], counts.held, counts.trained, on_device, hosted, held)


class _Guest(NamedTuple):
    """What a role adds to a rank that it shares with the policy. Its terms begin with its name."""

    at_work: dict[str, float]  # on the device, in a phase of its own
    idle: dict[str, float]  # on the host, in every phase

    @classmethod
    def of(cls, name: str, role: Case) -> "_Guest":
        """Take its fullest stage, as its stages need not lie on the same ranks as the policy's."""
        stages = (estimate_stage(role, stage) for stage in telling_stages(role))
        fullest = max(stages, key=lambda stage: stage.peak)
        terms = fullest.device[fullest.phase]
        # On a CPU nothing moves. A GPU's gradients are dropped.
        stays = ("weights", "optimizer", *(["gradients"] if role.on_cpu else []))
        idle = summed({term: terms.get(term, 0) for term in stays}, fullest.host.get("saving", {}))
        at_work = {term: size for term, size in terms.items() if not (role.on_cpu and term in idle)}

        def named(own: Terms) -> dict[str, float]:
            return {f"{name} {term}": size for term, size in own.items() if term != RUNTIME}

        return cls(named(at_work), named(idle))


def _gathered_for_generation(case: Case, stage: int, phases: dict[str, Terms]) -> tuple[float, int]:
    """Return the bytes of one layer's gathered experts, and the number of layers to keep gathered.

    Generation keeps as many as it can without exceeding the peak of the step's fullest phase.
    """
    layers = [kind for kind in case.stage_layers(stage) if kind.spec.is_moe]
    size = max(map(PassMemory(case, 0, 0).gathered_weights, set(layers)), default=0)
    if not size or not case.generates:
        return 0, 0
    totals = {phase: sum(terms.values()) for phase, terms in phases.items()}
    return size, min(int((max(totals.values()) - totals[GENERATION]) / size), len(layers))


def summed(*parts: Mapping[str, float]) -> Terms:
    """Add terms by name. Terms of zero bytes are dropped, but `workspace` stays for scripts."""
    total: Terms = {}
    for name, size in (term for part in parts for term in part.items()):
        if size or name == "workspace":
            total[name] = total.get(name, 0) + round(size)
    return total


def whole_gpu(case: Case, stage: int, engine: list[Stage]) -> Stage:
    """A stage of the policy, with whichever of the `engine`'s stages shares its GPU."""
    return case.generation.whole_gpu(estimate_stage(case, stage), engine)


def estimate(case: Case) -> list[Stage]:
    """The stages of the policy's own processes, without an engine's server on their GPUs."""
    return [estimate_stage(case, stage) for stage in range(len(case.stages))]


def telling_stages(case: Case) -> list[int]:
    """The stages that can be the fullest.

    They are the first stage, the last, and some of those between. Of the stages between that have
    the same layers, only the earliest is kept, as it has the most microbatches in flight.
    """
    last, seen = len(case.stages) - 1, {}
    for stage in range(last - 1, 0, -1):
        seen[tuple(case.stage_layers(stage))] = stage
    return sorted({0, last, *seen.values()})

"""The values of `policy` that make one model tiny but keep its switches: the policy, or a role."""

from typing import Any

from nemo_rl_moe.checks.classification import DEFINE_THE_MODEL
from nemo_rl_moe.config.schema.dtensor import SCHEDULER_MODULE
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.model import TINY
from nemo_rl_moe.models.source import RANDOM
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.layout import ENDS, FIELDS, Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig

MOMENT_DTYPES = (f"{CFG}.optimizer.exp_avg_dtype", f"{CFG}.optimizer.exp_avg_sq_dtype")
_WINDOW = 4
# At the usual 0.02 attention is nearly uniform, and hides faults. A role's differs, so that a
# teacher of the policy's family is another model.
_DEVIATION, _DEVIATION_OF_A_ROLE = 0.1, 0.15


def tiny_model(resolved: ResolvedConfig) -> dict[str, Any]:
    if not resolved.algorithm.trains:
        return _model(resolved)
    # Rounded moments would turn the layouts' last-digit differences into visible ones.
    in_float32 = dict.fromkeys(MOMENT_DTYPES, "torch.float32")
    return _model(resolved) | _schedule(resolved) | _adapters(resolved) | in_float32


def in_layout(resolved: ResolvedConfig, layout: Layout) -> dict[str, Any]:
    """The tiny model's parallel sizes. Its stages are uneven if the real ones are."""
    stages = resolved.stages or [0]
    ends: list[int | None] = [None, None]
    if layout.pp > 1 and _is_uneven(resolved):
        half = _depth(resolved) // 2
        ends = [half, half + 1] if stages[0] < stages[-1] else [half + 1, half]
    values = {
        **{name: getattr(layout, short) for short, name in FIELDS.items()},
        "sequence_parallel": resolved.fields.sequence_parallel and layout.tp > 1,
        **dict(zip(ENDS, ends, strict=True)),
    }
    return {f"{CFG}.{name}": value for name, value in values.items()}


def _is_uneven(resolved: ResolvedConfig) -> bool:
    return len(set(resolved.stages or ())) > 1


def _depth(resolved: ResolvedConfig) -> int:
    """The tiny model's number of layers when its pipeline stages are even."""
    return {**TINY, **families()[resolved.model.family].tiny}["num_hidden_layers"]


def _model(resolved: ResolvedConfig) -> dict[str, Any]:
    assert resolved.source is not None
    real, fields = resolved.source.config, resolved.fields
    family = families()[resolved.model.family]
    config = {**real, **TINY, **family.tiny, "layer_types": None, **family.tiny_like(real, fields)}
    if windows := [window for window in resolved.model.options.windows if window]:
        is_everywhere = len(windows) == len(resolved.model.options.windows)
        config |= {"sliding_window": _WINDOW, "max_window_layers": int(not is_everywhere)}
        if is_everywhere and real.get("layer_types"):  # without it, some families alternate
            config["layer_types"] = real["layer_types"][:1] * (
                _depth(resolved) + _is_uneven(resolved)
            )
    if resolved.layout.tp > fields.num_query_groups:
        config["num_key_value_heads"] = 1
    config |= {
        "num_hidden_layers": _depth(resolved) + _is_uneven(resolved),
        "head_dim": 16,
        "initializer_range": _DEVIATION_OF_A_ROLE if resolved.is_a_role else _DEVIATION,
        "quantization_config": None,
        "eos_token_id": family.tiny.get("eos_token_id"),
    }
    sized = (
        "num_layers",
        "moe_router_topk",
        "moe_router_num_groups",
        "moe_router_group_topk",
        "recompute_num_layers",
    )
    overrides = {
        name: value
        for name, value in (resolved.get(f"{CFG}.model_overrides") or {}).items()
        if name not in sized
    }
    return {
        "policy.model_name": RANDOM + resolved.model.family,
        "policy.hf_config_overrides": config,
        "policy.tokenizer": None,
        "policy.precision": "float32",
        f"{CFG}.pipeline_dtype": None,
        f"{CFG}.moe_expert_precision": None,
        f"{CFG}.model_overrides": overrides,
        f"{CFG}.moe_router_num_groups": 4 if fields.moe_router_group_topk else None,
        f"{CFG}.moe_router_group_topk": 2 if fields.moe_router_group_topk else None,
        **{
            f"policy.generation.mcore_generation_config.{name}": None
            for name in (*DEFINE_THE_MODEL, "precision")
        },
    }


def _schedule(resolved: ResolvedConfig) -> dict[str, Any]:
    """A learning rate at which three steps visibly move the weights."""
    warm_up = {
        "name": f"{SCHEDULER_MODULE}.LinearLR",
        "kwargs": {"start_factor": 0.5, "total_iters": 1},
    }
    return {
        "policy.scheduler": resolved.get("policy.scheduler") and [warm_up, {"milestones": []}],
        f"{CFG}.optimizer.lr": 1e-3,
        f"{CFG}.optimizer.min_lr": 1e-4,
        f"{CFG}.scheduler.lr_warmup_init": 5e-4,
        f"{CFG}.scheduler.lr_warmup_iters": min(
            resolved.get(f"{CFG}.scheduler.lr_warmup_iters"), 1
        ),
        f"{CFG}.scheduler.lr_decay_iters": None,
    }


def _adapters(resolved: ResolvedConfig) -> dict[str, Any]:
    if not resolved.get(f"{CFG}.peft.enabled"):
        return {}
    peft = resolved.settings["policy"]["megatron_cfg"]["peft"]
    # A pattern that picks layers by number would pick none of the few that are left.
    targets = [
        p.rpartition(".")[2] if any(x.isdigit() for x in p.split(".")) else p
        for p in peft["target_modules"]
    ]
    excluded = [
        p for p in peft["exclude_modules"] if not any(part.isdigit() for part in p.split("."))
    ]
    # With B at zero, A would have no gradient to compare in the first step.
    tiny = peft | {
        "dim": 4,
        "alpha": 4,
        "lora_B_init_method": "xavier",
        "target_modules": targets,
        "exclude_modules": excluded,
    }
    return {f"{CFG}.peft": tiny}

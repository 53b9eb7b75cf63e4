"""Apply a recipe to Megatron's configs. Each apply step sets only the fields that it states."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nemo_rl_moe.config.keys import keys_of
from nemo_rl_moe.config.schema.marks import Backend, SwitchedOff
from nemo_rl_moe.config.schema.megatron import DDPConfig, MegatronConfig, OptimizerConfig
from nemo_rl_moe.config.schema.policy import PolicyConfig
from nemo_rl_moe.errors import RecipeError

_CFG = "policy.megatron_cfg"
SWITCHED_OFF = tuple(
    name for name, key in keys_of(MegatronConfig).items() if isinstance(key.mark, SwitchedOff)
)


class Write(NamedTuple):
    """One assignment to a field of a Megatron config."""

    field: str
    value: Any
    key: str  # the recipe key that asks for it
    target_may_lack: bool = False


def _apply_moe_config(model_cfg: Any, config: PolicyConfig) -> None:
    """Set each MoE key that `config["megatron_cfg"]` states on `model_cfg`, and touch nothing else.

    A null is passed on where Megatron's field takes None, and is otherwise the same as an absent
    key. Raises RecipeError, before writing anything, where `model_cfg` lacks a stated field that it
    must have.
    """
    _write(model_cfg, _moe_writes(config))


def _write(target: Any, writes: Iterable[Write]) -> None:
    writes = list(writes)
    lacking = [write for write in writes if not hasattr(target, write.field)]
    for field, _, key, target_may_lack in lacking:
        if not target_may_lack:
            raise RecipeError.at(
                "", f"{key} is stated, and {type(target).__name__} has no field {field}.", key
            )
    for write in writes:
        if write not in lacking:
            setattr(target, write.field, write.value)
            continue
        # A target with slots, or a validated one, takes no new attribute.
        with contextlib.suppress(AttributeError, ValueError):
            setattr(target, write.field, write.value)


def _same_name(
    stated: Mapping[str, Any] | None, section: type, step: str, prefix: str
) -> Iterator[Write]:
    """Yield `step`'s assignments for the stated keys that are named after their Megatron field."""
    if not stated:
        return
    for name, key in keys_of(section).items():
        if name not in stated or not isinstance(key.mark, Backend) or key.mark.step != step:
            continue
        if stated[name] is not None or key.mark.takes_none:
            yield Write(name, stated[name], f"{prefix}.{name}", key.mark.target_may_lack)


def _megatron(config: PolicyConfig) -> MegatronConfig:
    return config.get("megatron_cfg") or {}


def _moe_writes(config: PolicyConfig) -> Iterator[Write]:
    stated = _megatron(config)
    yield from _same_name(stated, MegatronConfig, "moe", _CFG)
    for name in SWITCHED_OFF:
        if (value := stated.get(name)) is not None:
            yield Write(name, value, f"{_CFG}.{name}", target_may_lack=True)


def _parallel_writes(config: PolicyConfig) -> Iterator[Write]:
    return _same_name(_megatron(config), MegatronConfig, "parallel", _CFG)


def _precision_writes(config: PolicyConfig) -> Iterator[Write]:
    if precision := config.get("precision"):
        yield Write("bf16", precision == "bfloat16", "policy.precision")
        yield Write("params_dtype", precision, "policy.precision")


def _recompute_writes(config: PolicyConfig) -> Iterator[Write]:
    stated, switch = _megatron(config), f"{_CFG}.activation_checkpointing"
    if not stated.get("activation_checkpointing"):
        return
    if stated.get("recompute_granularity") == "selective":
        yield Write("recompute_granularity", "selective", f"{_CFG}.recompute_granularity")
        if "recompute_modules" in stated:
            yield Write(
                "recompute_modules", stated["recompute_modules"], f"{_CFG}.recompute_modules"
            )
    else:
        yield Write("recompute_granularity", "full", switch)
        yield Write("recompute_method", "uniform", switch)
        yield Write("recompute_num_layers", 1, switch)


def _optimizer_writes(config: PolicyConfig) -> Iterator[Write]:
    return _same_name(
        _megatron(config).get("optimizer"), OptimizerConfig, "optimizer", f"{_CFG}.optimizer"
    )


def _ddp_writes(config: PolicyConfig) -> Iterator[Write]:
    stated = _megatron(config).get("distributed_data_parallel_config")
    return _same_name(stated, DDPConfig, "ddp", f"{_CFG}.distributed_data_parallel_config")


_OTHER_MODEL_STEPS = (_parallel_writes, _precision_writes, _recompute_writes)


def apply_to_model(model_cfg: Any, config: PolicyConfig) -> None:
    """Apply the MoE, parallelism, precision and recompute keys to a TransformerConfig."""
    _apply_moe_config(model_cfg, config)
    for step in _OTHER_MODEL_STEPS:
        _write(model_cfg, step(config))


def optimizer_arguments(config: PolicyConfig) -> dict[str, Any]:
    """The stated fields of Megatron's OptimizerConfig."""
    return {write.field: write.value for write in _optimizer_writes(config)}


def ddp_arguments(config: PolicyConfig) -> dict[str, Any]:
    """The stated fields of Megatron's DistributedDataParallelConfig."""
    return {write.field: write.value for write in _ddp_writes(config)}


def keys_by_field(config: PolicyConfig) -> dict[str, str]:
    """Map each stated field to its recipe key. Fields may have a prefix, `optimizer.` or `ddp.`."""
    steps = {
        "": (_moe_writes, *_OTHER_MODEL_STEPS),
        "optimizer.": (_optimizer_writes,),
        "ddp.": (_ddp_writes,),
    }
    return {
        prefix + write.field: write.key
        for prefix in steps
        for step in steps[prefix]
        for write in step(config)
    }

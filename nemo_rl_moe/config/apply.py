"""Write a recipe onto backend configurations. A step writes what is stated and nothing else."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nemo_rl_moe.config.keys import keys_of
from nemo_rl_moe.config.schema.marks import Backend
from nemo_rl_moe.config.schema.megatron import DDPConfig, MegatronConfig, OptimizerConfig
from nemo_rl_moe.config.schema.policy import PolicyConfig
from nemo_rl_moe.errors import RecipeError

_CFG = "policy.megatron_cfg"


class Write(NamedTuple):
    field: str
    value: Any
    key: str  # the recipe key that asks for it


def _apply_moe_config(model_cfg: Any, config: PolicyConfig) -> None:
    """Set each MoE key that `config["megatron_cfg"]` states on `model_cfg`, and touch nothing else.

    A null is passed on where Megatron's field takes None, and is otherwise the same as an absent key.
    Raises RecipeError, before writing anything, where `model_cfg` lacks a stated field.
    """
    _write(model_cfg, _moe_writes(config))


def _write(target: Any, writes: Iterable[Write]) -> None:
    writes = list(writes)
    for field, _, key in writes:
        if not hasattr(target, field):
            raise RecipeError.at("", f"{key} is stated, and {type(target).__name__} has no field {field}.", key)
    for field, value, _ in writes:
        setattr(target, field, value)


def _same_name(stated: Mapping[str, Any] | None, section: type, step: str, prefix: str) -> Iterator[Write]:
    for name, key in keys_of(section).items():
        if not (isinstance(key.mark, Backend) and key.mark.step == step and stated and name in stated):
            continue
        if stated[name] is not None or key.mark.takes_none:
            yield Write(name, stated[name], f"{prefix}.{name}")


def _megatron(config: PolicyConfig) -> MegatronConfig:
    return config.get("megatron_cfg") or {}


def _moe_writes(config: PolicyConfig) -> Iterator[Write]:
    return _same_name(_megatron(config), MegatronConfig, "moe", _CFG)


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
            yield Write("recompute_modules", stated["recompute_modules"], f"{_CFG}.recompute_modules")
    else:
        yield Write("recompute_granularity", "full", switch)
        yield Write("recompute_method", "uniform", switch)
        yield Write("recompute_num_layers", 1, switch)


def _optimizer_writes(config: PolicyConfig) -> Iterator[Write]:
    if "max_grad_norm" in config:
        yield Write("clip_grad", config["max_grad_norm"] or 0.0, "policy.max_grad_norm")
    yield from _same_name(_megatron(config).get("optimizer"), OptimizerConfig, "optimizer", f"{_CFG}.optimizer")


def _ddp_writes(config: PolicyConfig) -> Iterator[Write]:
    name = "distributed_data_parallel_config"
    return _same_name(_megatron(config).get("distributed_data_parallel_config"), DDPConfig, "ddp", f"{_CFG}.{name}")


def apply_policy(model_cfg: Any, optimizer_cfg: Any, ddp_cfg: Any, config: PolicyConfig) -> dict[str, str]:
    """Run every step. Returns the recipe key behind each field, with `optimizer.` and `ddp.` before theirs."""
    _apply_moe_config(model_cfg, config)
    keys = {write.field: write.key for write in _moe_writes(config)}
    steps: list[tuple[str, Any, Callable[[PolicyConfig], Iterator[Write]]]] = [
        ("", model_cfg, _parallel_writes),
        ("", model_cfg, _precision_writes),
        ("", model_cfg, _recompute_writes),
        ("optimizer.", optimizer_cfg, _optimizer_writes),
        ("ddp.", ddp_cfg, _ddp_writes),
    ]
    for prefix, target, step in steps:
        _write(target, step(config))
        keys |= {prefix + write.field: write.key for write in step(config)}
    return keys

"""The environment variables that choose kernels. The driver reads them without torch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nemo_rl_moe.errors import InputError

NATIVE = "NEMO_RL_MOE_NATIVE"  # the best instruction set that our kernels may use
PRODUCTS = "NEMO_RL_MOE_PRODUCTS"  # whether our kernels or torch compute large GEMMs
FUSED = "NEMO_RL_MOE_FUSED"  # 0 switches off our fused GPU kernels

_INSTRUCTION_SETS = ("0", "avx2", "avx512", "avx512_bf16")  # the best comes last; 0 is none
_VALUES = {
    NATIVE: (*_INSTRUCTION_SETS, "1"),
    PRODUCTS: ("auto", "ours", "torch"),
    FUSED: ("0", "1"),
}


def misspelt(environment: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Yield each variable whose value would choose nothing, with the advice for it."""
    for name, allowed in _VALUES.items():
        if (value := str(environment.get(name, ""))) and value not in allowed:
            yield name, f"Set it to one of {', '.join(allowed)}, or unset it."


def check(environment: Mapping[str, str]) -> None:
    for name, advice in misspelt(environment):
        raise InputError(
            f"{name} is {environment[name]!r}, in the environment or in "
            f"policy.megatron_cfg.env_vars. {advice}"
        )


class Choice(NamedTuple):
    """The kernels that one rank would choose by itself."""

    instructions: str
    torch_multiplies: bool  # whether torch computes large bfloat16 products


def common_pins(choices: Sequence[Choice]) -> dict[str, str]:
    """Return the environment variables that make all ranks use the same kernels and rounding.

    The result is empty if the ranks already agree.
    """
    pins = {}
    instruction_sets = {choice.instructions for choice in choices}
    if len(instruction_sets) > 1:
        pins[NATIVE] = min(instruction_sets, key=_INSTRUCTION_SETS.index)
    if len({choice.torch_multiplies for choice in choices}) > 1:
        pins[PRODUCTS] = "ours"
    return pins

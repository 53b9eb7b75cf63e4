"""How much the paged KV cache holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.layers import standard_mixer

_BLOCK_SIZES = (64, 32, 16)  # larger blocks are faster to attend over, and leave more slots unused


class Demand(NamedTuple):
    """So many prompts, and the most that each of their sequences can come to cache."""

    prompts: int
    prompt_tokens: int
    sequences_each: int
    own_tokens: int


@dataclass(frozen=True)
class Capacity:
    block_size: int  # in tokens
    blocks: int = 0  # at most

    @classmethod
    def within(cls, tokens: int, demands: Sequence[Demand]) -> "Capacity":
        """The blocks that `tokens` pay for, or fewer where no more can be used.

        Any one sequence always fits.
        """
        sequences = sum(demand.prompts * demand.sequences_each for demand in demands)
        size = next(
            (size for size in _BLOCK_SIZES if 8 * size * sequences <= tokens), _BLOCK_SIZES[-1]
        )
        longest = max(max(demand.prompt_tokens, demand.own_tokens) for demand in demands)
        while size > 1 and (size >= 2 * longest or cls(size)._for_longest(demands) * size > tokens):
            size //= 2
        unit = cls(size)
        return cls(
            size,
            min(sum(map(unit.needed, demands)), max(tokens // size, unit._for_longest(demands))),
        )

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def needed(self, demand: Demand) -> int:
        own = self.blocks_for(max(demand.own_tokens, 1))
        return demand.prompts * (
            self.blocks_for(demand.prompt_tokens) + demand.sequences_each * own
        )

    def _for_longest(self, demands: Sequence[Demand]) -> int:
        return max(self.needed(demand._replace(prompts=1, sequences_each=1)) for demand in demands)

    def allocated(self, held: int) -> int:
        """The blocks in memory once so many have been held, which doubles up to `blocks`."""
        size = self.blocks
        while size > 1 and -(-size // 2) >= held:
            size = -(-size // 2)
        return size


def cache_bytes_per_token(fields: BackendFields, layers: int) -> int:
    """Keys and values of `layers` layers on one rank."""
    heads = max(fields.num_query_groups // fields.tensor_model_parallel_size, 1)
    return layers * heads * sum(head_widths(fields)) * (2 if fields.bf16 else 4)


def head_widths(fields: BackendFields) -> tuple[int, int]:
    """Of a query or key, and of a value."""
    return standard_mixer(fields).head_widths

"""How much the KV cache holds."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Capacity:
    prompts: int
    prompt_tokens: int
    sequences: int
    new_tokens: int

    @classmethod
    def within(cls, tokens: int, wanted: "Capacity", group: int) -> "Capacity":
        """As many of the wanted sequences as fit in `tokens`, with room for the prompts that keep them busy."""

        def holding(sequences: int) -> "Capacity":
            prompts = min(wanted.prompts, sequences, 2 * -(-sequences // group))
            return cls(prompts, wanted.prompt_tokens, sequences, wanted.new_tokens)

        return holding(max(bisect_right(range(1, wanted.sequences + 1), tokens, key=lambda n: holding(n).tokens), 1))

    @property
    def tokens(self) -> int:
        return self.prompts * self.prompt_tokens + self.sequences * self.new_tokens


def cache_bytes_per_token(fields: Mapping[str, Any], layers: int) -> int:
    """Keys and values of `layers` layers on one rank."""
    heads = max(fields["num_query_groups"] // fields["tensor_model_parallel_size"], 1)
    return layers * heads * sum(head_widths(fields)) * (2 if fields["bf16"] else 4)


def head_widths(fields: Mapping[str, Any]) -> tuple[int, int]:
    """Of a query or key, and of a value."""
    if fields["multi_latent_attention"]:
        return fields["qk_head_dim"] + fields["qk_pos_emb_head_dim"], fields["v_head_dim"]
    return fields["kv_channels"], fields["kv_channels"]

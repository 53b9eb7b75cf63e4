"""Both caches, as a forward pass uses them: pages for full attention, and slots for the rest."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.inference.kv_cache import KVCache
from nemo_rl_moe.inference.scheduler import Scheduler
from nemo_rl_moe.inference.sequence import Chunk, Sequence
from nemo_rl_moe.inference.state_cache import StateCache, StatePass
from nemo_rl_moe.mcore.attention import Attend, Mixing
from nemo_rl_moe.mcore.spans import Scoring
from nemo_rl_moe.spec.capacity import Capacity


class Caches:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.pages, self.states = KVCache(capacity, device), StateCache(capacity.slots, device)

    def hold(self, scheduler: Scheduler) -> None:
        self.pages.hold(scheduler.blocks.most_held)
        self.states.hold(scheduler.slots.most_held)

    def prefill(self, chunks: list[Chunk]) -> Mixing:
        """The chunks lie end to end, and any further rows are padding."""
        mixing = _mixing(lambda: self.pages.prefill(chunks), lambda: StatePass(self.states, chunks))
        return mixing._replace(phase="prefill") if chunks else mixing._replace(attend=_to_nothing)

    def decode(self, sequences: list[Sequence]) -> Mixing:
        """A row for each one's newest token, and any further rows are padding."""
        return _mixing(
            lambda: self.pages.decode(sequences), lambda: StatePass.decoding(self.states, sequences)
        )


def _mixing(paged: Callable[[], Attend], in_slots: Callable[[], StatePass]) -> Mixing:
    """Each is prepared when the first layer needs it."""
    paged, in_slots = cache(paged), cache(in_slots)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        chosen = in_slots().attend if scoring.window else paged()
        output = chosen(layer, query, key, value, scoring)
        missing = query.shape[0] - output.shape[0]
        return F.pad(output, (0, 0, 0, 0, 0, missing)) if missing else output

    return Mixing(attend, lambda *arguments: in_slots().recur(*arguments), "decode")


def _to_nothing(
    _layer: int, query: Tensor, _key: Tensor, value: Tensor, _scoring: Scoring
) -> Tensor:
    return query.new_zeros(*query.shape[:2], value.shape[2])

"""The KV cache. A prompt is stored, and read, once for all of its completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe import native
from nemo_rl_moe.backend.attention import Attend
from nemo_rl_moe.backend.spans import Span, SpanAttention
from nemo_rl_moe.plan.capacity import Capacity


@dataclass(frozen=True)
class Reader:
    """A running sequence, as attention sees it. The n-th reader owns the n-th sequence slot."""

    prompt_slot: int
    prompt_length: int
    member: int  # its place among the readers of that prompt
    cached: int  # its own tokens so far


class KVCache:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        # By layer: keys and values, each [slot, head, token, width].
        self.prompts: dict[int, list[Tensor]] = {}
        self.own: dict[int, list[Tensor]] = {}

    def _allocate(self, layer: int, key: Tensor, value: Tensor) -> None:
        size = self.capacity
        for store, slots, tokens in (
            (self.prompts, size.prompts, size.prompt_tokens),
            (self.own, size.sequences, size.new_tokens),
        ):
            # Zeros, because a masked value is still multiplied by its weight of 0.
            store[layer] = [x.new_zeros(slots, x.shape[1], tokens, x.shape[2]) for x in (key, value)]

    def prefill(self, slots: Sequence[int], lengths: Sequence[int], padded: int) -> Attend:
        """Attention over prompts that lie end to end, which also stores them."""
        starts = [sum(lengths[:index]) for index in range(len(lengths) + 1)]
        rows = [range(start, stop) for start, stop in zip(starts, [*starts[1:], padded], strict=True)]
        attention = SpanAttention([Span(part, (part,)) for part in rows if part], self.device)
        slot = self._tensor([slot for slot, length in zip(slots, lengths, strict=True) for _ in range(length)])
        position = self._tensor([position for length in lengths for position in range(length)])

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if layer not in self.prompts:
                self._allocate(layer, key, value)
            for store, new in zip(self.prompts[layer], (key, value), strict=True):
                store[slot, :, position] = new[: len(slot)]
            return attention(query, key, value, scale)

        return attend

    def decode(self, readers: Sequence[Reader]) -> Attend:
        """Attention of one new token a reader over its prompt and its own tokens. Further rows are padding."""
        table = self._tensor([[r.prompt_slot, r.prompt_length, r.member, r.cached] for r in readers])
        if native.serves(next(iter(self.own.values()))[0]):
            return partial(self._attend_natively, table)
        slot, length, member, cached = table.T
        count, rows = len(readers), torch.arange(len(readers), device=self.device)
        slots, members = 1 + max(r.prompt_slot for r in readers), 1 + max(r.member for r in readers)
        longest, newest = max(r.prompt_length for r in readers), 1 + max(r.cached for r in readers)
        prompt_hidden = torch.arange(longest, device=self.device) >= length[:, None]
        own_hidden = torch.arange(newest, device=self.device) > cached[:, None]
        hidden = torch.cat([prompt_hidden, own_hidden], dim=1)[:, None, None]

        def through_prompts(each: Tensor, matrix: Tensor) -> Tensor:
            """each [reader, head, repeat, n] times its prompt's matrix [slot, head, n, m], read once a prompt."""
            _, heads, repeats, width = each.shape
            grouped = each.new_zeros(slots, heads, members, repeats, width)
            grouped[slot, :, member] = each
            return (grouped.flatten(2, 3) @ matrix).unflatten(2, (members, repeats))[slot, :, member]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            for store, new in zip(self.own[layer], (key, value), strict=True):
                store[rows, :, cached] = new[:count]
            own_keys, own_values = (store[:count, :, :newest] for store in self.own[layer])
            keys, values = (store[:slots, :, :longest] for store in self.prompts[layer])
            asking = query[:count].unflatten(1, (key.shape[1], -1))  # [reader, head, repeat, width]
            scores = torch.cat([through_prompts(asking, keys.mT), asking @ own_keys.mT], dim=-1).float() * scale
            weights = scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1).to(query.dtype)
            output = through_prompts(weights[..., :longest], values) + weights[..., longest:] @ own_values
            return F.pad(output.flatten(1, 2), (0, 0, 0, 0, 0, len(query) - count))

        return attend

    def _attend_natively(
        self, readers: Tensor, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        (_, heads, key_width), value_width = key.shape, value.shape[2]
        result, new = query.new_zeros(*query.shape[:2], value_width), map(Tensor.contiguous, (query, key, value))
        tensors = *new, *self.prompts[layer], *self.own[layer], readers, query.new_full((), scale), result
        sizes = readers.shape[0], heads, query.shape[1] // heads, key_width, value_width
        rooms = self.capacity.prompt_tokens, self.capacity.new_tokens
        native.call("attend", tensors, *sizes, *rooms, torch.get_num_threads())
        return result

    def move(self, sources: Sequence[int], targets: Sequence[int], tokens: int) -> None:
        """Keep the running sequences in the first slots, so that decoding reads no finished one."""
        source, target = self._tensor(sources), self._tensor(targets)
        for stores in self.own.values():
            for store in stores:
                store[target, :, :tokens] = store[source, :, :tokens]

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

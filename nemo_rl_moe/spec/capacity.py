"""How much the built-in engine's caches hold."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mixers import Attention, CompressedAttention, Mixer

_BLOCK_SIZES = (64, 32, 16)  # larger blocks are faster to attend over, and leave more slots unused


def cache_budget(settings: Recipe) -> int:
    """The most bytes that a rank's caches may take."""
    engine = settings["policy"]["generation"]["mcore_generation_config"]
    return int(engine["buffer_size_gb"] * 2**30)


class Demand(NamedTuple):
    """A number of prompts, and the most tokens that they and their sequences can cache."""

    prompts: int
    prompt_tokens: int
    sequences_each: int
    own_tokens: int


class CacheSize(NamedTuple):
    """The bytes of cache that a token and a slot take on one rank."""

    per_token: int  # of full attention
    per_slot: int  # of windows and recurrences, for each prompt and each sequence

    @classmethod
    def of(cls, layers: Iterable[LayerSpec], fields: BackendFields, longest: int) -> "CacheSize":
        """The cache size of these layers, for sequences of up to `longest` tokens."""
        counts, ranks = Counter(layers).items(), fields.tensor_model_parallel_size
        sizes = [
            (cls._of_mixer(each.mixer, fields, longest), n) for each, n in counts if each.mixer
        ]
        sizes += [
            (cls(0, each.ngrams.state_values(each.hidden, ranks) * 4), n)
            for each, n in counts
            if each.ngrams
        ]
        return cls(*(sum(size[part] * n for size, n in sizes) for part in range(2)))

    @classmethod
    def of_largest_stage(
        cls, layers: Sequence[LayerSpec], stages: Sequence[int], fields: BackendFields, longest: int
    ) -> "CacheSize":
        """The size on the largest pipeline stage. All use it, so that their schedulers agree."""
        bounds = pairwise(accumulate(stages, initial=0))
        sizes = [cls.of(layers[start:stop], fields, longest) for start, stop in bounds]
        return cls(*map(max, zip(*sizes, strict=True)))

    @classmethod
    def _of_mixer(cls, mixer: Mixer, fields: BackendFields, longest: int) -> "CacheSize":
        ranks = fields.tensor_model_parallel_size
        if not isinstance(mixer, Attention):
            return cls(0, mixer.state_values // ranks * 4)
        width = 2 if fields.bf16 else 4
        token = mixer.cached_values(ranks) * width
        if isinstance(mixer, CompressedAttention):
            return cls(token, mixer.state_values * width)
        window = mixer.window_within(longest)
        return cls(0, token * window) if window else cls(token, 0)

    def draft_tokens(self, settings: Recipe) -> int:
        """The most tokens in a draft: none with slots, which cannot take a rejected token back."""
        engine = settings["policy"]["generation"]["mcore_generation_config"]
        return 0 if self.per_slot else engine["draft_tokens"]

    def for_one_sequence(self, tokens: int) -> int:
        return tokens * self.per_token + 2 * self.per_slot


@dataclass(frozen=True)
class Capacity:
    """The block size, and the most blocks and slots that the caches may hold."""

    block_size: int  # in tokens
    blocks: int = 0  # at most
    slots: int = 0

    @classmethod
    def of(cls, budget: int, size: CacheSize, demands: Sequence[Demand]) -> "Capacity":
        """Divide `budget` bytes. Slots get up to half, or more if the blocks need less."""
        unlimited = cls.within(1 << 62, demands)
        slots = 0
        if size.per_slot:
            left = budget - unlimited.blocks * unlimited.block_size * size.per_token
            owners = sum(each.prompts * (1 + each.sequences_each) for each in demands)
            slots = max(min(owners, max(left, budget // 2) // size.per_slot), 2)
        if not size.per_token:
            return replace(unlimited, slots=slots)
        tokens = (budget - slots * size.per_slot) // size.per_token
        return replace(cls.within(tokens, demands), slots=slots)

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
        """The number of blocks that are allocated once `held` have been in use."""
        return doubled(held, self.blocks)


def doubled(held: int, most: int) -> int:
    """The size of a cache that grows by doubling, up to `most`, once it has held `held`."""
    size = most
    while size > 1 and -(-size // 2) >= held:
        size = -(-size // 2)
    return size

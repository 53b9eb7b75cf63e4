"""The spec of Qwen4's n-gram embedding, which its config calls a per-layer embedding (PLE).

Each head hashes a token and those before it to a row of one large table. The rows are projected,
gated by the residual streams, convolved over the tokens, and added to the streams.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count, islice

from nemo_rl_moe.models.weights import PerHead, Replicated, Table, Weight, norm

_HF_HASH = "ple.ple_embedding"
_GOLDEN_GAMMA, _SEED_STEP = 0x9E3779B97F4A7C15, 10007


@dataclass(frozen=True)
class NgramEmbedding:
    ordinal: int  # among the model's n-gram embeddings, each of which hashes differently
    streams: int
    longest: int  # the n-grams have from 2 to this many tokens
    heads_each: int  # for each length of n-gram
    width: int  # of all heads together
    least_rows: int  # of a head
    row_multiple: int  # to which the table is padded
    shards: int  # in which the files store the table
    kernel: int  # the convolution's taps, which lie `longest` tokens apart
    vocab_size: int
    eos: int  # no n-gram reaches back past this token, which also stands for what is missing
    seed: int

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_each

    @cached_property
    def head_rows(self) -> list[int]:
        """Each head's number of rows. They are consecutive primes, through all the layers."""
        primes = filter(_is_prime, count(self.least_rows))
        return list(islice(primes, self.ordinal * self.heads, (self.ordinal + 1) * self.heads))

    @property
    def first_rows(self) -> list[int]:
        return list(accumulate(self.head_rows[:-1], initial=0))

    @property
    def multipliers(self) -> list[int]:
        """An odd factor for each place in an n-gram, whose product with a token fits in int64."""
        bound = max((2**63 - 1) // self.vocab_size // 2, 1)
        draws = _splitmix64(self.seed + _SEED_STEP * self.ordinal)
        return [2 * (draw % bound) + 1 for draw in islice(draws, 1, 1 + self.longest)]

    @property
    def constants(self) -> dict[str, list[int]]:
        """The hash's int64 tensors by Hugging Face name. Files hold them beside the weights."""
        return {
            f"{_HF_HASH}.layer_multipliers": self.multipliers,
            f"{_HF_HASH}.ngram_heads_vocab_sizes": self.head_rows,
            f"{_HF_HASH}.ngram_heads_offsets": self.first_rows,
        }

    @property
    def table(self) -> Table:
        rows = math.ceil(sum(self.head_rows) / self.row_multiple) * self.row_multiple
        name, shape = f"{_HF_HASH}.ngram_embedding.weight", (rows, self.width // self.heads)
        return Table("ngrams.table.weight", name, shape, math.ceil(rows / self.shards))

    def state_values(self, hidden: int, ranks: int) -> int:
        """The elements cached per sequence on a TP rank: the last tokens and convolution inputs."""
        return self.longest - 1 + (self.kernel - 1) * self.longest * self.streams * hidden // ranks

    def weights(self, hidden: int) -> Iterator[Weight]:
        wide = self.streams * hidden
        yield self.table
        yield Replicated("ngrams.key_weight", "ple.key_proj.weight", (wide, self.width))
        yield Replicated("ngrams.value_weight", "ple.value_proj.weight", (hidden, self.width))
        for part in ("key", "query", "conv"):
            yield norm(f"ngrams.{part}_norm", f"ple.norm_{part}", wide)
        yield PerHead("ngrams.conv_weight", "ple.conv1d.weight", (wide,), (1, self.kernel))


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % each for each in range(2, math.isqrt(number) + 1))


def _splitmix64(seed: int) -> Iterator[int]:
    """Yield the outputs of the SplitMix64 generator."""
    for step in count(1):
        value = (seed + step * _GOLDEN_GAMMA) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            value = (value ^ value >> shift) * factor % 2**64
        yield value ^ value >> 31

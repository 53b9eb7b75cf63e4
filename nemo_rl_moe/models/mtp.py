"""The description of a family's multi-token-prediction (MTP) layers.

An MTP layer joins a token's embedding with the hidden state of the token before it, runs
transformer layers of its own, its *blocks*, and predicts the next token through the model's output
layer. The first one reads the model's last hidden states, and each later one those before it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.layers import ATTENTION, LayerSpec, Options
from nemo_rl_moe.models.streams import GatedStreams
from nemo_rl_moe.models.weights import Replicated, norm

MTP_COUNTS = "num_nextn_predict_layers", "num_mtp_layers"  # two names of one key


class MtpNames(NamedTuple):
    """The published names of an MTP layer's modules.

    `{first}` and `{last}` stand for the prefixes of its first and its last block.
    """

    blocks: str  # the list that holds the blocks
    embedding_norm: str = "{first}enorm"
    hidden_norm: str = "{first}hnorm"
    projection: str = "{first}eh_proj"
    final_norm: str = "{last}shared_head.norm"


@dataclass(frozen=True)
class Mtp:
    """The MTP layers in a model's published files."""

    count: int
    names: MtpNames
    config: Mapping[str, Any]  # the keys with which a config.json states them
    first_block: int = 0  # its number in `names.blocks`
    pattern: str = ATTENTION  # a letter for each block of a layer, as `Options.pattern` has

    def blocks(self, options: Options, fields: BackendFields) -> list[LayerSpec]:
        """One layer's blocks. They are its plainest kind of attention, and any experts."""
        own = replace(options, pattern=self.pattern, windows=(), ngrams=(), reusing_choice=())
        sparse = fields.changed({"moe_layer_freq": 1})
        return [own.layer(sparse, index) for index in range(len(self.pattern))]

    def prefixes(self, layer: int) -> list[str]:
        """For each block of a layer, the prefix that makes its Hugging Face names absolute."""
        first = self.first_block + layer * len(self.pattern)
        return [f"{self.names.blocks}.{first + index}." for index in range(len(self.pattern))]

    def weights(self, layer: int, hidden: int) -> list[Replicated]:
        """A layer's weights outside its blocks. Their Hugging Face names are absolute."""
        prefixes = self.prefixes(layer)
        names = MtpNames(*(n.format(first=prefixes[0], last=prefixes[-1]) for n in self.names))
        return [
            norm("embedding_norm", names.embedding_norm, hidden),
            norm("hidden_norm", names.hidden_norm, hidden),
            Replicated("projection.weight", f"{names.projection}.weight", (hidden, 2 * hidden)),
            norm("final_norm", names.final_norm, hidden),
        ]


@dataclass(frozen=True)
class StreamsMtp(Mtp):
    """Qwen4's MTP layer, which reads the residual streams before they are merged.

    It adds the projected embedding to each projected stream, and ends in a merge of its own.
    """

    streams: GatedStreams = field(kw_only=True)

    def weights(self, layer: int, hidden: int) -> list[Replicated]:
        names, square = self.names, (hidden, hidden)
        merge = self.streams.final_weights(hidden)
        return [
            norm("embedding_norm", names.embedding_norm, hidden),
            norm("hidden_norm", names.hidden_norm, self.streams.count * hidden),
            Replicated("of_embedding.weight", f"{names.projection}_embedding.weight", square),
            Replicated("of_hidden.weight", f"{names.projection}_hidden.weight", square),
            *(replace(each, hf_name=each.hf_name.replace("model.", "mtp.")) for each in merge),
        ]

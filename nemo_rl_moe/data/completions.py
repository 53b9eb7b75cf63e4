"""From sampled tokens to the text that rewards see."""

import logging
from collections.abc import Collection, Sequence

from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.data.tokenizer import ChatTokenizer
from nemo_rl_moe.types import Tokens

logger = logging.getLogger(__name__)

_KEY = "policy.tokenizer.keep_special_tokens"


class CompletionDecoder:
    def __init__(
        self, tokenizer: ChatTokenizer, settings: Recipe, stop_tokens: Collection[int]
    ) -> None:
        hf, self.stop_tokens = tokenizer.hf, stop_tokens
        self.backend = hf.backend_tokenizer
        self.keeps_special_tokens = settings["policy"]["tokenizer"]["keep_special_tokens"]
        delimiter = settings["env"]["math"]["reasoning_delimiter"] or ""
        added = self.backend.get_added_tokens_decoder()
        # Were the delimiter's own tokens removed, every completion would score 0.
        self.removed = {
            at: token.content
            for at, token in added.items()
            if token.special and token.content not in delimiter
        }
        # UNK, PAD, BOS and EOS are no part of any format. The set is emptied at the first warning.
        self.worth_a_warning = self.removed.keys() - {
            hf.unk_token_id,
            hf.pad_token_id,
            hf.bos_token_id,
            hf.eos_token_id,
        }

    def decode(self, completions: Sequence[Tokens]) -> list[str]:
        shown = [self._shown(tokens.tolist()) for tokens in completions]
        return self.backend.decode_batch(shown, skip_special_tokens=False)

    def _shown(self, tokens: list[int]) -> list[int]:
        before_the_stop = tokens[:-1] if tokens[-1] in self.stop_tokens else tokens
        if self.keeps_special_tokens:
            return before_the_stop
        if lost := self.worth_a_warning.intersection(before_the_stop):
            self.worth_a_warning = set()
            names = ", ".join(self.removed[token] for token in sorted(lost))
            logger.warning(
                f"the model sampled {names}, and rewards do not see special tokens. "
                f"If one looks for them, set {_KEY}=true."
            )
        return [token for token in tokens if token not in self.removed]

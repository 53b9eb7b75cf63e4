"""The publishers' chat templates of the families that we build, read where others keep them.

TRL ships most. Kimi's, MiniMax's and a few more are in llama.cpp, which `make test` fetches. Each
gets a tokenizer of single bytes, with the family's own added tokens and end tokens.
"""

import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TRL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
LLAMA_CPP = Path(__file__).parents[2] / ".venv" / "llama-cpp-templates"
BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Added tokens that the publishers do not mark as special.
_ORDINARY = rf"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|<{BAR}[^{BAR}]+{BAR}>"
_SPECIAL = (
    r"<\|\w+\|>|<SPECIAL_\d+>|<sop>|\[gMASK\]|\]~!b\[|\]~b\]|\[e~\[|\[TOOL_CALLS\]"
    rf'|{BAR}DSML{BAR}|<\|\w+>|<\w+\|>|<\|"\|>'
)


class Family(NamedTuple):
    """The first of `stops` is the tokenizer's EOS, and generation_config.json has them all."""

    patterns: tuple[str, ...]  # of the files' names, in either folder
    stops: tuple[str, ...]
    bos: str | None = None


FAMILIES = {
    "deepseek": Family(
        ("deepseekv[34]*", "deepseek_r1*", "deepseek-ai-DeepSeek-V*"),
        (f"<{BAR}end▁of▁sentence{BAR}>",),
        f"<{BAR}begin▁of▁sentence{BAR}>",
    ),
    "gemma": Family(
        ("gemma4*", "google-gemma-4-*"), ("<eos>", "<turn|>", "<|tool_response>"), "<bos>"
    ),
    "glm": Family(("glm[45]*", "GLM-4.*"), ("<|endoftext|>", "<|user|>", "<|observation|>")),
    "gpt_oss": Family(("gptoss*", "openai-gpt-oss*"), ("<|return|>", "<|endoftext|>", "<|call|>")),
    "granite": Family(("ibm-granite-granite-*",), ("<|end_of_text|>",), "<|end_of_text|>"),
    "kimi": Family(("moonshotai-Kimi-K2", "Kimi-K2-*"), ("[EOS]", "<|im_end|>"), "[BOS]"),
    "llama": Family(
        ("llama3*",), ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"), "<|begin_of_text|>"
    ),
    "minimax": Family(("MiniMax-M2",), ("[e~[",), "]~!b["),
    "mixtral": Family(
        ("mistral", "mistral_v?", "mistral_training", "mistral_v?_*"), ("</s>",), "<s>"
    ),
    "nemotron_2": Family(("NVIDIA-Nemotron-Nano-v2",), ("<SPECIAL_12>", "</s>"), "<s>"),
    "nemotron_3": Family(("nemotron_3*",), ("<|im_end|>", "</s>"), "<s>"),
    "qwen": Family(("qwen[23]*", "Qwen-QwQ-32B"), ("<|im_end|>", "<|endoftext|>")),
    "smollm2": Family(("smollm2*",), ("<|im_end|>",), "<|im_start|>"),
}


class Published(NamedTuple):
    name: str
    family: Family
    path: Path

    @property
    def source(self):
        return self.path.read_text()

    def tokenizer(self):
        return _tokenizer(self)

    def save(self, folder):
        """Write a tokenizer's folder, and return the overrides with which a recipe uses it."""
        hf = self.tokenizer()
        hf.save_pretrained(folder / "tokenizer")
        stops = {"eos_token_id": hf.convert_tokens_to_ids(list(self.family.stops))}
        (folder / "tokenizer/generation_config.json").write_text(json.dumps(stops))
        return [
            f"policy.tokenizer.name={folder / 'tokenizer'}",
            "policy.hf_config_overrides.vocab_size=320",
        ]


@functools.cache
def _tokenizer(published):
    source, family = published.source, published.family
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    special = sorted({*family.stops, *filter(None, [family.bos]), *re.findall(_SPECIAL, source)})
    ordinary = sorted(set(re.findall(_ORDINARY, source)) - set(special))
    backend.add_special_tokens(special)
    backend.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=family.stops[0],
        bos_token=family.bos,
        chat_template=source,
    )


PUBLISHED = {
    path.stem: Published(path.stem, family, path)
    for family in FAMILIES.values()
    for folder in (TRL, LLAMA_CPP)
    for pattern in family.patterns
    for path in sorted(folder.glob(f"{pattern}.jinja"))
    if "_vl" not in path.stem  # models with vision are not built
}

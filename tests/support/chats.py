"""A tokenizer with a chat template, and an engine that says what a test has written for it."""

import json
from concurrent.futures import Future

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.rollout.collector import Tally
from nemo_rl_moe.trainer.collectors import open_collectors
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import Episode

_TOOLS = (
    "{% if tools %}<s>system\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}"
    "<tool_call></tool_call></s>\n{% endif %}"
)
_HEADER = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"


def _template(turn):
    return _TOOLS + "{% for m in messages %}<s>{{ m.role }}\n" + turn + "{% endfor %}" + _HEADER


PLAIN = _template("{{ m.content }}</s>{{ '\\n' }}")
DROPS_REASONING = _template(
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>{{ '\\n' }}"
)
CLOSES_ONLY_THE_LAST = _template(
    "{{ m.content }}{{ '</s>' if loop.last or m.role != 'assistant' }}{{ '\\n' }}"
)
MARKS_TURNS = _template(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{{ '\\n' }}"
    "{% endgeneration %}{% else %}{{ m.content }}</s>{{ '\\n' }}{% endif %}"
)


def chat_tokenizer(template=PLAIN):
    """A token for each byte, and one for `ab`."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template
    )


def with_chat_tokenizer(folder, template=PLAIN):
    chat_tokenizer(template).save_pretrained(folder / "tokenizer")
    return [
        f"policy.tokenizer.name={folder / 'tokenizer'}",
        "policy.hf_config_overrides.vocab_size=259",
    ]


def on_rows(folder, rows, **source):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"data_path": str(folder / "rows.jsonl"), **source}
    return ["data=null", f"data={json.dumps({'train': source})}"]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class ScriptedEngine:
    """Sample `s` says `scripts[s]`, turn by turn. A text is ended; a list of tokens is cut."""

    replicas = 1

    def __init__(self, scripts, hf=None, stop_tokens=None):
        self.hf, self.scripts = hf or chat_tokenizer(), list(map(iter, scripts))
        self.stop_tokens = stop_tokens or [self.hf.eos_token_id]
        self.requests = []  # in order, each with the text that its turn follows

    def send(self, replica, sampling, request):
        future, episodes = Future(), []
        for sample in request.samples:
            self.requests.append((request, self.hf.decode([*request.prompt, *request.history])))
            turn = next(self.scripts[sample])
            tokens = self.hf.encode(f"{turn}</s>") if isinstance(turn, str) else turn
            logprobs = np.full(len(tokens), -1, np.float32)
            is_cut = tokens[-1] not in self.stop_tokens
            episodes.append(Episode.sampled(np.array(tokens, np.int32), logprobs, is_cut))
        future.set_result(episodes)
        return future

    def work(self):
        return False


def play(folder, scripts, *overrides, template=PLAIN, row=None, published=None, **source):
    """The scored group of one prompt, and the engine that it was played on."""
    stated = [
        *(published.save(folder) if published else with_chat_tokenizer(folder, template)),
        *on_rows(folder, [row or {"input": "Hi", "output": "7"}], **source),
        "grpo.num_prompts_per_step=1",
        f"grpo.num_generations_per_prompt={len(scripts)}",
        "grpo.val_period=0",
        "grpo.val_at_end=false",
    ]
    run = prepare(read_recipe("quickstart", [*stated, *overrides]))
    engine = ScriptedEngine(scripts, run.chat_format.hf, run.spec.stop_tokens)
    with open_collectors(run) as collector:
        (group,) = collector(engine, {}).groups(run.prompts.draw(1), 1, 0, Tally())
    return group, engine

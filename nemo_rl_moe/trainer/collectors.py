"""Start a run's rewards, tools and environments, which outlast its workers."""

import contextlib
import re
from collections.abc import Callable, Iterator

from nemo_rl_moe.data.completions import CompletionDecoder
from nemo_rl_moe.data.prompts import Data, PromptStream
from nemo_rl_moe.data.tokenizer import ChatTokenizer
from nemo_rl_moe.data.turns import TurnEncoder
from nemo_rl_moe.envs.pools import InteractionPools
from nemo_rl_moe.envs.tool_calls import ToolCallParser
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.rewards.scorer import Scorer
from nemo_rl_moe.rollout.collector import Collector
from nemo_rl_moe.rollout.conversations import Conversations
from nemo_rl_moe.rollout.engine import Engine
from nemo_rl_moe.rollout.turns import Rules
from nemo_rl_moe.trainer.prepare import Prepared
from nemo_rl_moe.types import Prompt


@contextlib.contextmanager
def open_collectors(run: Prepared) -> Iterator[Callable[[Engine], Collector]]:
    """Gives a function that makes a collector for an engine."""
    with contextlib.ExitStack() as stack:
        decoder, conversations = run.decoder(), None
        scorer = stack.enter_context(open_scorer(run.data, decoder))
        if run.spec.has_turns:
            pools = stack.enter_context(contextlib.closing(InteractionPools(run.plan.recipe)))
            conversations = Conversations(_rules(run, decoder, pools))
        yield lambda engine: Collector(run.plan.settings, engine, decoder, scorer, conversations)


@contextlib.contextmanager
def open_scorer(data: Data, decoder: CompletionDecoder) -> Iterator[Scorer]:
    """Start the rewards, and refuse data that lacks the answers which they turn out to take."""
    with contextlib.closing(Scorer(data.recipe, decoder)) as scorer:
        for examples in data.train + data.validation:
            for reward in filter(scorer.takes_the_answer, examples.rewards):
                examples.require_answers(reward)
        yield scorer


def _rules(run: Prepared, decoder: CompletionDecoder, pools: InteractionPools) -> Rules:
    plan, tokenizer = run.plan, run.tokenizer
    encoder, parser = TurnEncoder(tokenizer, run.spec.stop_tokens), None
    if any(pools.tools.values()):
        parser = ToolCallParser(plan.recipe, tokenizer.hf, tokenizer.template_for_tools)
    for prompt in _one_prompt_a_source(run):
        if prompt.interaction and prompt.interaction.environment:
            encoder.require_observations(prompt, "user")
        if prompt.tools:
            encoder.require_observations(prompt, "tool")
            _require_tools_shown(prompt, tokenizer)
    return Rules(
        encoder,
        decode=lambda tokens: decoder.decode([tokens])[0],
        parser=parser,
        pools=pools,
        max_turns=plan.settings["grpo"]["max_rollout_turns"],
        max_tokens=plan.longest_sequence,
    )


def _require_tools_shown(prompt: Prompt, tokenizer: ChatTokenizer) -> None:
    """Refuse a chat template that leaves the tools out, unless the prompt itself names one."""
    if not tokenizer.template or prompt.text != tokenizer.render(prompt.messages):
        return
    names = [tool["function"]["name"] for tool in prompt.tools]
    if not any(re.search(rf"\b{re.escape(name)}\b", prompt.text) for name in names):
        raise InputError(
            f"{prompt.place}: the model would never learn of its tools ({', '.join(names)}), as "
            "the chat template does not show them and the prompt names none.\n  Describe them in "
            "a system_prompt_file, or name another policy.tokenizer.chat_template."
        )


def _one_prompt_a_source(run: Prepared) -> Iterator[Prompt]:
    for part in run.prompts.parts:
        yield from PromptStream([part], run.tokenizer, run.prompts.longest, 1, None).draw(1)
    yield from {prompt.source: prompt for prompt in run.validation}.values()

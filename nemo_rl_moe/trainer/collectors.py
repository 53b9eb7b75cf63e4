"""Start a run's rewards, tools, environments and agents, which outlast its workers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

from nemo_rl_moe.chat.completions import CompletionDecoder
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.config.roles import REWARD_ROLE
from nemo_rl_moe.data.prompts import Data
from nemo_rl_moe.envs.pools import InteractionPools
from nemo_rl_moe.rewards.penalties import Penalties
from nemo_rl_moe.rewards.scorer import Scorer
from nemo_rl_moe.rollout.agents import Agents
from nemo_rl_moe.rollout.collector import Collector
from nemo_rl_moe.rollout.conversations import Conversations
from nemo_rl_moe.rollout.engine import Engine
from nemo_rl_moe.rollout.sessions import MAX_TURNS, SessionRules
from nemo_rl_moe.rollout.turns import Rules
from nemo_rl_moe.trainer.prepare import Prepared
from nemo_rl_moe.trainer.reward_model import RewardModel

# Builds the Collector of an engine, given the workers of the roles that have been started.
CollectorFactory = Callable[[Engine, Mapping[str, WorkerGroup]], Collector]


@contextlib.contextmanager
def open_collectors(run: Prepared) -> Iterator[CollectorFactory]:
    """Start the user's code, and yield a factory of an engine's Collector."""
    with contextlib.ExitStack() as stack:
        decoder, conversations = run.decoder(), None
        scorer = stack.enter_context(open_scorer(run.data, decoder))
        if run.spec.has_turns:
            pools = stack.enter_context(contextlib.closing(InteractionPools(run.resolved.recipe)))
            rules, agents = _rules(run, decoder, pools), None
            if run.resolved.has_agents:
                agents = Agents(run.resolved.recipe, session_rules(run), rules.decode)
                stack.callback(agents.close)
            conversations = Conversations(rules, agents)
        recipe, penalties = run.resolved.recipe, Penalties(run.chat_format, run.spec.stop_tokens)
        reward_model = RewardModel(run.roles[REWARD_ROLE]) if REWARD_ROLE in run.roles else None

        def collector_for(engine: Engine, roles: Mapping[str, WorkerGroup]) -> Collector:
            if reward_model and (workers := roles.get(REWARD_ROLE)):
                scorer.by_the_model = functools.partial(reward_model.verdicts, workers)
            return Collector(recipe, engine, decoder, scorer, penalties, conversations)

        yield collector_for


@contextlib.contextmanager
def open_scorer(data: Data, decoder: CompletionDecoder) -> Iterator[Scorer]:
    """Start the rewards, and refuse data that lacks the answers which they turn out to take."""
    with contextlib.closing(Scorer(data.recipe, decoder)) as scorer:
        for examples in data.train + data.validation:
            for reward in filter(scorer.takes_the_answer, examples.rewards):
                examples.require_answers(reward)
        yield scorer


def session_rules(run: Prepared) -> SessionRules:
    """An agent has a loop of its own, so our default limit on turns is not meant for it."""
    is_stated = run.resolved.stated(run.algorithm.key("max_rollout_turns"))
    max_turns = run.algorithm.max_turns if is_stated else MAX_TURNS
    return SessionRules(
        run.chat_format, run.spec.stop_tokens, max_turns, run.resolved.longest_sequence
    )


def _rules(run: Prepared, decoder: CompletionDecoder, pools: InteractionPools) -> Rules:
    return Rules(
        run.chat_format,
        run.spec.stop_tokens,
        decode=lambda tokens: decoder.decode([tokens])[0],
        pools=pools,
        max_turns=run.algorithm.max_turns,
        max_tokens=run.resolved.longest_sequence,
    )

"""Time a step of episodes with few turns and with many, to see whether a turn's cost stays flat.

A random two-layer MoE acts in an environment, with Qwen3's chat template and routing replay. Every
turn has equally many tokens. All runs in this process, so that the CPU time of the driver can be
told from the engine's.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

TOKENS_BETWEEN_TURNS = 28  # at most, with a token for each byte


class Counter:
    def reset(self, row: Any) -> None:
        self.total = 0

    def step(self, action: str) -> tuple[str, float, bool]:
        self.total += sum(action.encode())
        return str(self.total % 10), self.total % 7 / 7, False


@contextlib.contextmanager
def cpu_seconds(owner: type, method: str) -> Iterator[list[float]]:
    """Collect this process's CPU time during each call of a method."""
    spent, original = [], getattr(owner, method)

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.process_time()
        result = original(*args, **kwargs)
        spent.append(time.process_time() - started)
        return result

    with mock.patch.object(owner, method, timed):
        yield spent


def measure(turns: int, options: argparse.Namespace) -> dict[str, float]:
    """The median step of a run whose episodes have `turns` turns. The first step is left out."""
    from nemo_rl_moe import api
    from nemo_rl_moe.cluster.engine_group import EngineGroup
    from nemo_rl_moe.rollout.collector import Collector
    from nemo_rl_moe.trainer.policy import Policy
    from tests.support.published_templates import PUBLISHED

    steps, count = [], turns * options.prompts * options.generations

    def after_step(step: api.Step) -> None:
        assert step.metrics["train/turns_mean"] == turns
        seconds = {"driver": sum(rollout) - sum(engine), "engine": sum(engine)}
        seconds["training"] = sum(training)
        steps.append({f"{name}_cpu_ms": 1000 * each / count for name, each in seconds.items()})
        steps[-1]["step_seconds"] = step.metrics["timing/train/total_step_time"]
        for spent in (rollout, engine, training):
            spent.clear()

    with (
        tempfile.TemporaryDirectory() as folder,
        cpu_seconds(Collector, "groups") as rollout,
        cpu_seconds(EngineGroup, "generate") as engine,
        cpu_seconds(Policy, "train") as training,
    ):
        longest = 64 + max(options.turns) * (options.tokens + TOKENS_BETWEEN_TURNS)
        overrides = [
            *PUBLISHED["qwen3"].save(Path(folder)),
            f"data.train.environment={__file__}:Counter",
            "data.default.env_name=null",
            f"grpo.max_rollout_turns={turns}",
            f"grpo.max_num_steps={options.steps + 1}",
            f"grpo.num_prompts_per_step={options.prompts}",
            f"grpo.num_generations_per_prompt={options.generations}",
            "grpo.val_period=0",
            "grpo.val_at_end=false",
            f"policy.max_total_sequence_length={longest}",
            f"policy.generation.max_new_tokens={options.tokens}",
            "policy.generation.ignore_eos=true",
            "policy.router_replay.enabled=true",
            "policy.megatron_cfg.expert_model_parallel_size=1",
            "cluster.gpus_per_node=1",
            "cluster.in_process=true",
            f"logger.log_dir={folder}/log",
            *options.overrides,
        ]
        api.train("quickstart", overrides, quiet=True, callbacks=[after_step])
    return {name: statistics.median(step[name] for step in steps[1:]) for name in steps[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[4, 40], help="of an episode")
    parser.add_argument("--tokens", type=int, default=8, help="that a turn samples")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--generations", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each run")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' published templates

    found = {turns: measure(turns, options) for turns in options.turns}
    if options.json:
        print(json.dumps(found))
        return
    print(
        f"{'turns':>6}{'step (s)':>10}   CPU ms a turn:{'driver':>8}{'engine':>8}{'training':>10}"
    )
    for turns, each in found.items():
        print(
            f"{turns:6}{each['step_seconds']:10.3f}{'':17}{each['driver_cpu_ms']:8.2f}"
            f"{each['engine_cpu_ms']:8.2f}{each['training_cpu_ms']:10.2f}"
        )
    few, many = min(found), max(found)
    growth = found[many]["step_seconds"] / found[few]["step_seconds"]
    print(f"{many / few:g} times the turns take {growth:.1f} times as long.")


if __name__ == "__main__":
    main()

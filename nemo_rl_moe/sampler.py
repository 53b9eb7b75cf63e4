"""Scored groups for a step or a validation: draw prompts, generate, score, and filter."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nemo_rl_moe.algorithms.rewards import is_informative
from nemo_rl_moe.batch import Group, Prompt, sampling_of
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.data.tokenizer import ChatTokenizer
from nemo_rl_moe.envs.scoring import Scorer
from nemo_rl_moe.rollout.client import Rollout


@dataclass
class Draw:
    kept: list[Group] = field(default_factory=list)
    generated: list[Group] = field(default_factory=list)
    dropped: int = 0  # for equal rewards
    rounds: int = 0
    out_of_prompts: bool = False


@dataclass
class Sampler:
    settings: Recipe
    rollout: Rollout
    tokenizer: ChatTokenizer
    scorer: Scorer
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by phase, until the loop takes them

    def draw(self, prompts: PromptStream, step: int) -> Draw:
        """The step's groups. There are too few where the prompts or dynamic sampling's rounds ran out."""
        cfg, draw = self.settings["grpo"], Draw()
        wanted, dynamic = cfg["num_prompts_per_step"], cfg["use_dynamic_sampling"]
        for _ in range(cfg["dynamic_sampling_max_gen_batches"] if dynamic else 1):
            drawn = prompts.draw(max(int(wanted * cfg["batch_multiplier"]), 1) if dynamic else wanted)
            if not drawn or (not dynamic and len(drawn) < wanted):
                draw.out_of_prompts = True
                break
            groups = self._groups(drawn, step, len(draw.generated), validation=False)
            kept = [group for group in groups if not dynamic or is_informative(group, cfg)]
            draw.rounds, draw.dropped = draw.rounds + 1, draw.dropped + len(groups) - len(kept)
            draw.generated += groups
            draw.kept += kept[: wanted - len(draw.kept)]
            if len(draw.kept) == wanted:
                break
        return draw

    def validate(self, prompts: Sequence[Prompt], step: int) -> list[Group]:
        size = self.settings["grpo"]["val_batch_size"] or len(prompts)
        batches = (
            self._groups(prompts[at : at + size], step, at, validation=True) for at in range(0, len(prompts), size)
        )
        return [group for batch in batches for group in batch]

    def _groups(self, prompts: Sequence[Prompt], step: int, first: int, validation: bool) -> list[Group]:
        cfg, started = self.settings["grpo"], time.perf_counter()
        count = cfg["val_num_generations_per_prompt"] if validation else cfg["num_generations_per_prompt"]
        streams = [(cfg["seed"], int(validation), step, first + index) for index in range(len(prompts))]
        sampling = sampling_of(self.settings["policy"]["generation"], validation)
        completions = self.rollout.generate([prompt.tokens for prompt in prompts], streams, count, sampling)
        generated = time.perf_counter()
        texts = self.tokenizer.decode([completion.tokens for group in completions for completion in group])
        rewards = np.array(self.scorer.score([(prompts[index // count], text) for index, text in enumerate(texts)]))
        self.seconds["generation"] += generated - started
        self.seconds["reward_calculation"] += time.perf_counter() - generated
        parts = [slice(index * count, (index + 1) * count) for index in range(len(prompts))]
        return [Group(p, c, texts[part], rewards[part]) for p, c, part in zip(prompts, completions, parts, strict=True)]

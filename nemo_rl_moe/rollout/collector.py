"""Scored groups for a step or a validation: draw prompts, generate, score, and filter."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from nemo_rl_moe.algorithms.rewards import is_informative
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.data.completions import CompletionDecoder
from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.rewards.scorer import Scorer, Verdicts
from nemo_rl_moe.rollout.engine import Rollout
from nemo_rl_moe.types import Finished, Group, Prompt, sampling_of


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
    decoder: CompletionDecoder
    scorer: Scorer
    seconds: dict[str, float] = field(
        default_factory=lambda: defaultdict(float)
    )  # by phase, until the loop takes them

    def draw(self, prompts: PromptStream, step: int) -> Draw:
        """The step's groups. There are too few where the prompts or dynamic sampling's rounds ran out."""
        cfg, draw = self.settings["grpo"], Draw()
        wanted, dynamic = cfg["num_prompts_per_step"], cfg["use_dynamic_sampling"]
        for _ in range(cfg["dynamic_sampling_max_gen_batches"] if dynamic else 1):
            drawn = prompts.draw(
                max(int(wanted * cfg["batch_multiplier"]), 1) if dynamic else wanted
            )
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
        else:
            draw.out_of_prompts = not prompts.has(1, prompts.position)
        return draw

    def validate(self, prompts: Sequence[Prompt], step: int) -> list[Group]:
        size = self.settings["grpo"]["val_batch_size"] or len(prompts)
        batches = (
            self._groups(prompts[at : at + size], step, at, validation=True)
            for at in range(0, len(prompts), size)
        )
        return [group for batch in batches for group in batch]

    def _groups(
        self, prompts: Sequence[Prompt], step: int, first: int, validation: bool
    ) -> list[Group]:
        cfg, started = self.settings["grpo"], time.perf_counter()
        count = (
            cfg["val_num_generations_per_prompt"]
            if validation
            else cfg["num_generations_per_prompt"]
        )
        streams = [
            (cfg["seed"], int(validation), step, first + index) for index in range(len(prompts))
        ]
        sampling = sampling_of(self.settings["policy"]["generation"], validation)
        texts: dict[
            tuple[int, int], str
        ] = {}  # by prompt and sample, in the order that scoring got them
        scoring: list[Future[list[Verdicts]]] = []

        def score(finished: Sequence[Finished]) -> None:
            new = list(
                zip(finished, self.decoder.decode([tokens for *_, tokens in finished]), strict=True)
            )
            texts.update({(prompt, sample): text for (prompt, sample, _), text in new})
            scoring.append(
                self.scorer.begin([(prompts[prompt], text) for (prompt, *_), text in new])
            )

        completions = self.rollout.generate(
            [prompt.tokens for prompt in prompts], streams, count, sampling, score
        )
        generated, places = time.perf_counter(), list(product(range(len(prompts)), range(count)))
        score([(p, s, completions[p][s].tokens) for p, s in places if (p, s) not in texts])
        verdicts = dict(
            zip(texts, (each for part in scoring for each in part.result()), strict=True)
        )
        rewards = self.scorer.accept(
            [(prompts[p], texts[p, s]) for p, s in places], [verdicts[at] for at in places]
        )
        self.seconds["generation"] += generated - started
        self.seconds["reward_calculation"] += time.perf_counter() - generated
        return [
            Group(
                prompt,
                completions[p],
                [texts[p, s] for s in range(count)],
                np.array(rewards[p * count : (p + 1) * count]),
                [
                    {reward.name: each.reward for reward, each in verdicts[p, s].items()}
                    for s in range(count)
                ],
            )
            for p, prompt in enumerate(prompts)
        ]

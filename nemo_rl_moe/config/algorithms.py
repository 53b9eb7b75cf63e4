"""Each training algorithm's settings, read from its section of the recipe.

`trainer/algorithms/` has what each algorithm does in a step.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from nemo_rl_moe.config.keys import keys_of, lookup
from nemo_rl_moe.config.schema.algorithm import LossConfig
from nemo_rl_moe.config.schema.run import Recipe

CRITIC = "critic"  # the name of PPO's role
RowKind = Literal["prompts", "chats", "pairs"]

_SFT_BATCH = 32  # the batch size if policy.train_global_batch_size is null
_OF_THE_KL = ("kl_type", "mixed_kl_weight", "zero_outside_topk")  # distillation's keys of `loss_fn`


@dataclass(frozen=True)
class AlgorithmConfig:
    """The settings that the loop, the data loader, `check` and `plan` need from any algorithm."""

    section: ClassVar[str]  # its section of the recipe
    loss: ClassVar[str]  # its module in `algorithms/losses/`
    generates: ClassVar[bool]  # whether it samples completions, and so needs an engine and rewards
    rows: ClassVar[RowKind] = "prompts"  # what its data's rows are
    batch_unit: ClassVar[int] = 1  # the sequences that the policy's batch sizes count as one
    rows_key: ClassVar[str]  # the recipe key that sets `rows_per_step`
    async_key: ClassVar[str]  # the section that lets generation run ahead, if it generates
    trains: ClassVar[bool] = True  # false for a frozen role
    other_keys: ClassVar[tuple[str, ...]] = ()  # those outside its section that only it reads
    unread_keys: ClassVar[tuple[str, ...]] = ()  # those that other algorithms read, and it does not
    needs_old_logprobs: ClassVar[bool] = True  # whether its loss reads `LossTokens.old`
    scalar_head: ClassVar[bool] = False  # whether its model gives one number in place of logits
    reads_top_logits: ClassVar[bool] = False  # which it takes from whole float32 logits
    needs_rewards: ClassVar[bool] = True  # if it generates; otherwise they only go into the metrics

    seed: int
    max_num_steps: int
    max_num_epochs: int
    rows_per_step: int
    val_period: int
    val_at_start: bool
    val_at_end: bool
    max_val_rows: int | None
    val_start_at: int = -1
    sequences_per_row: int = 1
    val_sequences_per_row: int = 1
    val_rows_at_once: int | None = None  # None is all of them
    max_turns: int = 1
    max_rounds: int = 0  # of dynamic sampling in a step; 0 is no dynamic sampling
    oversampling: float = 1.0  # rows drawn in a round of dynamic sampling, per row that trains
    drops_truncated: bool = False
    kl_penalty: float = 0.0
    passes: int = 1  # over each step's batch
    idle_steps: int = 0  # the first steps, in which the model does not train
    stop_at: tuple[str, float] | None = None  # a validation metric, and the value that ends the run

    @classmethod
    def of(cls, settings: Recipe) -> "AlgorithmConfig":
        raise NotImplementedError

    @classmethod
    def key(cls, name: str) -> str:
        """The dotted key of `name` in the algorithm's section."""
        return f"{cls.section}.{name}"

    @property
    def module(self) -> str:
        """Its module in `trainer/algorithms/`."""
        return self.section

    def roles(self, settings: Recipe) -> "list[Role]":
        """The models that the algorithm needs beside the policy."""
        return []

    def for_role(self, kind: "type[AlgorithmConfig]") -> "AlgorithmConfig":
        """A role's settings: this algorithm's seed, steps and batches, without a KL term."""
        return replace(kind(**vars(self)), kl_penalty=0.0, idle_steps=0)

    def passes_in(self, steps: int) -> int:
        """The passes over a batch that a run makes in its first `steps`."""
        return max(steps - self.idle_steps, 0) * self.passes

    @classmethod
    def own_metric_name(cls, name: str) -> str:
        """Translate NeMo RL's name for a metric, as `checkpointing.metric_name` may have it."""
        return "loss" if name == "val_loss" else name

    @property
    def sequences_per_step(self) -> int:
        return self.rows_per_step * self.sequences_per_row

    @property
    def rows_per_round(self) -> int:
        """The rows that are sampled together. Dynamic sampling may take several rounds a step."""
        return max(int(self.rows_per_step * self.oversampling), 1)

    @property
    def rows_drawn_per_step(self) -> int:
        """The fewest rows that a step takes from the data."""
        return max(self.rows_per_round, self.rows_per_step)

    @property
    def validates(self) -> bool:
        return self.val_period > 0 or self.val_at_start or self.val_at_end


class FrozenModel(AlgorithmConfig):
    """The settings of a role that only runs forward passes."""

    section, generates, trains = "frozen", False, False  # no recipe has that section
    reads_top_logits = True  # a teacher may be asked for them


class Resources(NamedTuple):
    """The GPUs that a role asks for. They come out of the cluster's."""

    key: str  # the section that has `num_nodes` and `gpus_per_node`
    nodes: int | None
    per_node: int | None


@dataclass(frozen=True)
class Role:
    """A model beside the policy, such as a teacher. It has its own family, size and layout."""

    name: str  # as it follows "the" in a message
    algorithm: AlgorithmConfig  # says whether it trains, and with which head and loss
    # Each key or section of `policy`, with the recipe's key that sets it for the role. A later
    # pair wins.
    keys: Sequence[tuple[str, str]]
    resources: Resources | None = None  # None shares the policy's GPUs
    implied: Mapping[str, Any] = field(default_factory=dict)  # keys of `policy` that it forces
    reads_episodes: bool = True  # as the policy's tokens, so it needs the same vocabulary

    @classmethod
    def in_section(
        cls, settings: Recipe, name: str, section: str, algorithm: AlgorithmConfig, **more: Any
    ) -> "Role":
        """The role that a section with the schema of `RoleConfig` describes."""
        key = f"{section}.resources"
        asked = [lookup(settings, f"{key}.{each}") for each in ("num_nodes", "gpus_per_node")]
        resources = Resources(key, *asked) if any(asked) else None
        return cls(name, algorithm, [("policy", section)], resources, **more)

    def own_key(self, key: str, stated: Mapping[str, str] | None = None) -> str:
        """The recipe's key for a key of `policy`. `stated` holds those known to set a value."""
        origins, section = {**dict(self.keys), **(stated or {})}, key
        while section and section not in origins:
            section = section.rpartition(".")[0]
        return origins[section] + key.removeprefix(section) if section else key


def _shared_keys(section: Mapping[str, Any]) -> dict[str, Any]:
    """Read the keys that have the same name in every algorithm's section."""
    names = ("seed", "max_num_steps", "max_num_epochs", "val_period", "val_at_start", "val_at_end")
    return {name: section[name] for name in names}


class OnPolicyAlgorithm(AlgorithmConfig):
    """The settings of an algorithm that trains on its own samples.

    Its section has GRPO's names for its keys. It need not have those that `of` reads with `get`.
    """

    generates = True

    @classmethod
    def of(cls, settings: Recipe) -> AlgorithmConfig:
        cfg = lookup(settings, cls.section)
        metric, threshold = cfg["stop_at_validation_metric"], cfg["stop_at_validation_threshold"]
        is_dynamic = cfg.get("use_dynamic_sampling", False)
        return cls(
            **_shared_keys(cfg),
            rows_per_step=cfg["num_prompts_per_step"],
            max_val_rows=cfg["max_val_samples"],
            val_start_at=cfg["val_start_at"],
            sequences_per_row=cfg["num_generations_per_prompt"],
            val_sequences_per_row=cfg["val_num_generations_per_prompt"],
            val_rows_at_once=cfg["val_batch_size"],
            max_turns=cfg["max_rollout_turns"],
            max_rounds=cfg["dynamic_sampling_max_gen_batches"] if is_dynamic else 0,
            oversampling=cfg["batch_multiplier"] if is_dynamic else 1.0,
            drops_truncated=cfg.get("overlong_filtering", False),
            kl_penalty=settings["loss_fn"]["reference_policy_kl_penalty"],
            stop_at=(metric, threshold) if metric and threshold is not None else None,
        )


class GRPOAlgorithm(OnPolicyAlgorithm):
    """GRPO's settings. DAPO is GRPO with other values."""

    section, loss = "grpo", "policy_gradient"
    rows_key, async_key = "grpo.num_prompts_per_step", "grpo.async_grpo"

    @classmethod
    def of(cls, settings: Recipe) -> AlgorithmConfig:
        config = super().of(settings)
        is_opd = settings["grpo"]["adv_estimator"]["name"] == "opd"
        return OPDAlgorithm(**vars(config)) if is_opd else config


class OPDAlgorithm(GRPOAlgorithm):
    """GRPO's settings, where teachers give the advantages. `config/teachers.py` has their roles."""

    module, needs_rewards = "opd", False


class DistillationAlgorithm(OnPolicyAlgorithm):
    """The settings of on-policy distillation by a KL over the teacher's top-k tokens."""

    section, loss = "distillation", "topk_kl"
    needs_old_logprobs = needs_rewards = False
    reads_top_logits = True
    rows_key, async_key = "distillation.num_prompts_per_step", "distillation.async_distillation"
    other_keys = ("teacher", *(f"loss_fn.{name}" for name in _OF_THE_KL))
    unread_keys = (
        "async_rl",
        "data.rest",
        *(f"loss_fn.{name}" for name in keys_of(LossConfig) if name not in _OF_THE_KL),
    )

    @classmethod
    def of(cls, settings: Recipe) -> AlgorithmConfig:
        return replace(super().of(settings), kl_penalty=0.0)

    def roles(self, settings: Recipe) -> list[Role]:
        return [Role.in_section(settings, "teacher", "teacher", self.for_role(FrozenModel))]


class PPOAlgorithm(OnPolicyAlgorithm):
    """PPO's settings."""

    section, loss, other_keys = "ppo", "policy_gradient", ("value", "value_loss_fn")
    rows_key, async_key = "ppo.num_prompts_per_step", "ppo.async_ppo"

    @classmethod
    def of(cls, settings: Recipe) -> AlgorithmConfig:
        ppo, config = settings["ppo"], super().of(settings)
        if config.max_num_epochs < 0:  # no limit, so enough for the smallest data set
            rows = config.rows_drawn_per_step * max(config.max_rounds, 1)
            config = replace(config, max_num_epochs=config.max_num_steps * rows)
        return replace(
            config, passes=ppo["ppo_epochs"], idle_steps=ppo["policy_training_start_step"]
        )

    def roles(self, settings: Recipe) -> list[Role]:
        if settings["ppo"]["adv_estimator"]["name"] != "gae":
            return []
        return [Role.in_section(settings, CRITIC, "value", self.for_role(Critic))]


class Critic(AlgorithmConfig):
    """The settings of PPO's critic, which has the policy's steps and batches."""

    section, loss, generates, scalar_head = "ppo", "value", False, True
    needs_old_logprobs = False


class SFTAlgorithm(AlgorithmConfig):
    """The settings of supervised fine-tuning."""

    section, loss, generates = "sft", "cross_entropy", False
    rows: ClassVar[RowKind] = "chats"
    rows_key = "policy.train_global_batch_size"

    @classmethod
    def of(cls, settings: Recipe) -> AlgorithmConfig:
        cfg = lookup(settings, cls.section)
        validated = cfg["val_batches"] * cfg["val_global_batch_size"]
        return cls(
            **_shared_keys(cfg),
            rows_per_step=settings["policy"]["train_global_batch_size"] or _SFT_BATCH,
            max_val_rows=validated if validated > 0 else None,
            sequences_per_row=cls.batch_unit,
        )


class PairwiseAlgorithm(SFTAlgorithm):
    """The settings of an algorithm that trains on preference pairs. Its batch sizes count pairs."""

    rows, batch_unit = "pairs", 2

    @classmethod
    def own_metric_name(cls, name: str) -> str:
        """NeMo RL has `validation-SOURCE_METRIC`, and calls its one source `default`."""
        metrics = r"(?:preference_|sft_)?loss|accuracy|rewards_\w+_mean"
        if found := re.fullmatch(rf"validation-(.+?)_({metrics})", name):
            return found[2] if found[1] == "default" else f"{found[2]}/{found[1]}"
        return super().own_metric_name(name)


class DPOAlgorithm(PairwiseAlgorithm):
    """The settings of Direct Preference Optimization."""

    section, loss = "dpo", "dpo"

    @classmethod
    def of(cls, settings: Recipe) -> AlgorithmConfig:
        beta = settings["dpo"]["reference_policy_kl_penalty"]
        return replace(super().of(settings), kl_penalty=beta)


class RMAlgorithm(PairwiseAlgorithm):
    """The settings of a reward model's training."""

    section, loss, scalar_head = "rm", "bradley_terry", True

    @classmethod
    def of(cls, settings: Recipe) -> AlgorithmConfig:
        config = super().of(settings)
        return replace(config, max_num_steps=sys.maxsize) if config.max_num_steps < 0 else config


# A recipe runs the first of these whose section is switched on, or else the last.
ALGORITHMS: tuple[type[AlgorithmConfig], ...] = (
    SFTAlgorithm,
    DPOAlgorithm,
    RMAlgorithm,
    DistillationAlgorithm,
    PPOAlgorithm,
    GRPOAlgorithm,
)

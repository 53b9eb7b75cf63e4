"""A role's recipe: the user's, with the role's keys in the place of the policy's.

So everything that checks, plans or builds the policy does the same for a teacher, a reward model
or a critic. Its findings name the keys that the user wrote.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from nemo_rl_moe.config.algorithms import AlgorithmConfig, FrozenModel, Role
from nemo_rl_moe.config.inactive import without_inactive
from nemo_rl_moe.config.keys import key_at, keys_of, lookup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.merging import Statement
from nemo_rl_moe.config.rewards import uses_a_reward_model
from nemo_rl_moe.config.schema.megatron import MegatronConfig
from nemo_rl_moe.config.schema.policy import GenerationConfig
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.config.teachers import teacher_roles
from nemo_rl_moe.config.validation import validate
from nemo_rl_moe.errors import Finding, Level

REWARD_ROLE = "reward model"
_POLICY_KEY = re.compile(r"(?<![\w./-])policy(\.\w+)+")
_MODEL, _LENGTH = "policy.model_name", "policy.max_total_sequence_length"
# Where a role does not state one of these, it takes the policy's value.
_INHERITED = (
    _LENGTH,
    "policy.precision",
    "policy.train_global_batch_size",
    "policy.train_micro_batch_size",
    "policy.sequence_packing.enabled",
    "policy.sequence_packing.train_mb_tokens",
    "policy.share_prompts",
    "policy.logprob_chunk_size",
    "policy.generation.temperature",
)
_OF_GENERATION = (
    *(f"generation.{name}" for name in keys_of(GenerationConfig) if name != "temperature"),
    "generation_batch_size",
    "refit_buffer_size_gb",
    "router_replay",
)
_OF_TRAINING = (
    "train_global_batch_size",
    "max_grad_norm",
    "optimizer",
    "scheduler",
    "megatron_cfg.optimizer",
    "megatron_cfg.scheduler",
    "megatron_cfg.distributed_data_parallel_config",
    "megatron_cfg.peft",
    "megatron_cfg.checkpoint",
    "megatron_cfg.activation_checkpointing",
    "megatron_cfg.recompute_granularity",
    "megatron_cfg.recompute_modules",
    "megatron_cfg.freeze_moe_router",
    "megatron_cfg.moe_router_load_balancing_type",
    "megatron_cfg.moe_aux_loss_coeff",
    "megatron_cfg.moe_z_loss_coeff",
    "megatron_cfg.moe_router_bias_update_rate",
    "megatron_cfg.moe_gradient_scale",
)
_OF_MTP = [f"megatron_cfg.{name}" for name in keys_of(MegatronConfig) if name.startswith("mtp_")]
_OF_READING_TEXT = (
    "max_total_sequence_length",
    "tokenizer.chat_template",
    "tokenizer.chat_template_kwargs",
    "tokenizer.keep_special_tokens",
    "tokenizer.response_template",
)


def roles_of(recipe: LoadedRecipe) -> list[Role]:
    """The models that a recipe needs beside its policy."""
    if isinstance(recipe, RoleRecipe):
        return []
    # The reward model comes first, so that it has the same GPUs in `eval`, which starts no other.
    for_rewards = [_reward_model(recipe)] if uses_a_reward_model(recipe) else []
    return [*for_rewards, *recipe.algorithm.roles(recipe.settings), *teacher_roles(recipe)]


class _FrozenClassifier(FrozenModel):
    scalar_head = True


def _reward_model(recipe: LoadedRecipe) -> Role:
    section, algorithm = "env.reward_model", recipe.algorithm.for_role(_FrozenClassifier)
    role = Role.in_section(recipe.settings, REWARD_ROLE, section, algorithm, reads_episodes=False)
    lengths = [f"{section}.{name}" for name in ("max_total_sequence_length", "max_model_len")]
    renamed = [("policy.train_micro_batch_size", f"{section}.batch_size"), (_LENGTH, lengths[1])]
    # Its own tokenizer and template may need more tokens for an episode than the policy's.
    is_stated = any(lookup(recipe.values, key) for key in lengths)
    implied = {} if is_stated else {_LENGTH: 2 * lookup(recipe.settings, _LENGTH)}
    return replace(role, keys=[*role.keys, *renamed], implied=implied)


@dataclass
class RoleRecipe(LoadedRecipe):
    """A recipe whose `policy` is a role. `shown` and `secrets` are still those of the `parent`."""

    parent: LoadedRecipe
    role: Role
    origins: dict[str, str]  # where the user states each key of `policy` that has a value

    @classmethod
    def of(cls, parent: LoadedRecipe, role: Role, nodes: int, per_node: int) -> "RoleRecipe":
        """Build the recipe of a role that runs on so many nodes and GPUs."""
        section = _Section(parent)
        for key in (*_INHERITED, *(["policy.tokenizer.name"] if role.reads_episodes else [])):
            section.take(key, key)
        unread = _unread_keys(role)
        notes = [
            parent.finding("note", origin, f"{origin} has no effect: {reason}.")
            for key, origin in role.keys
            for origin, reason in section.take(key, origin, unread)
        ]
        for key, value in role.implied.items():
            section.put(key, value, [Statement(value, f"implied for the {role.name}")])
        section.find_the_models_folder()
        policy, invalid = validate(section.values, ())
        cluster = {**parent.settings["cluster"], "num_nodes": nodes, "gpus_per_node": per_node}
        values = without_inactive(parent.values) | {"loss_fn": None, "cluster": cluster}
        recipe = cls(
            **{name: getattr(parent, name) for name in LoadedRecipe.__dataclass_fields__},
            parent=parent,
            role=role,
            origins=section.origins,
        )
        recipe = replace(
            recipe,
            values=cast(Recipe, values | {"policy": policy.get("policy", {})}),
            statements=section.statements,
        )
        recipe.findings = notes + [recipe.finding("error", *each) for each in invalid.items()]
        return recipe

    @cached_property
    def algorithm(self) -> AlgorithmConfig:
        return self.role.algorithm

    def own_key(self, key: str) -> str:
        """The key with which the user sets the role's `key`."""
        return self.role.own_key(key, self.origins)

    def reworded(self, text: str) -> str:
        """Replace each key of `policy` in a message by the role's own."""
        return _POLICY_KEY.sub(lambda match: self.own_key(match[0]), text)

    def is_its_own(self, key: str) -> bool:
        """Whether a key of the user's configures this role, and not the policy or the run."""
        own = (origin for _, origin in self.role.keys if not origin.startswith("policy."))
        return any(f"{key}.".startswith(f"{origin}.") for origin in own)

    def finding(self, level: Level, key: str, message: str) -> Finding:
        key, message = self.own_key(key), self.reworded(message)
        whose = "" if self.is_its_own(key) else f"For the {self.role.name}, "
        return self.parent.finding(level, key, whose + message)

    def holds_a_secret(self, key: str) -> bool:
        return self.parent.holds_a_secret(self.own_key(key))


def _unread_keys(role: Role) -> dict[str, str]:
    """The keys of `policy` that mean nothing for a role, each with the reason."""
    reasons = dict.fromkeys(_OF_GENERATION, "only the policy generates")
    reasons |= dict.fromkeys(_OF_MTP, "only the policy trains multi-token prediction")
    if role.algorithm.scalar_head:
        reasons["generation.temperature"] = f"the {role.name} has no logits"
    if not role.algorithm.trains:
        reasons |= dict.fromkeys(_OF_TRAINING, f"the {role.name} is frozen")
    if role.reads_episodes:
        reasons |= dict.fromkeys(_OF_READING_TEXT, f"the {role.name} reads the policy's tokens")
    if not role.resources:
        reasons["megatron_cfg.env_vars"] = f"the {role.name} runs in the policy's processes"
    return {f"policy.{name}": reason for name, reason in reasons.items()}


class _Section:
    """A `policy` section, which is put together from the keys of a recipe."""

    def __init__(self, recipe: LoadedRecipe) -> None:
        self.recipe = recipe
        self.values: dict[str, Any] = {}
        self.statements: dict[str, list[Statement]] = {}
        self.origins: dict[str, str] = {}

    def take(
        self, key: str, origin: str, unread: Mapping[str, str] | None = None
    ) -> list[tuple[str, str]]:
        """Merge in what `origin` states as `key`. Returns the unread origins, with the reasons."""
        skipped = []
        for own, stated, value in self._parts(key, origin, unread or {}):
            if unread and own in unread:
                skipped += [(stated, unread[own])] if value is not None else []
            else:
                self.put(own, value, self._history(stated))
                self.origins[own] = stated
        return skipped

    def put(self, key: str, value: Any, history: list[Statement]) -> None:
        *sections, name = key.split(".")
        tree = self.values
        for section in sections:
            tree = tree.setdefault(section, {})
        tree[name], self.statements[key] = value, history

    def find_the_models_folder(self) -> None:
        """Look for a relative folder beside the recipe too, as for any file that it names."""
        name = lookup(self.values, _MODEL)
        if isinstance(name, str) and not os.path.exists(os.path.expanduser(name)):
            found = self.recipe.find_file(self.origins[_MODEL])
            if found and found.is_dir():
                self.put(_MODEL, str(found), self.statements[_MODEL])

    def _parts(
        self, key: str, origin: str, unread: Mapping[str, str]
    ) -> Iterator[tuple[str, str, Any]]:
        """Yield the key, origin and value of each leaf, and of each unread section as a whole."""
        value = lookup(self.recipe.values, origin, ...)
        if isinstance(value, dict) and key not in unread and _is_a_section(key):
            for name in value:
                if key_at(f"{key}.{name}") or not key_at(f"{origin}.{name}"):  # not `resources`
                    yield from self._parts(f"{key}.{name}", f"{origin}.{name}", unread)
        elif value is not ... and not (value is None and _is_a_section(key)):
            yield key, origin, value

    def _history(self, key: str) -> list[Statement]:
        """The statements of `key`, of a key inside it, or of the section that supplied it."""
        if statement := self.recipe.statement(key):
            return self.recipe.statements.get(key) or [statement]
        return self._history(key.rpartition(".")[0])


def _is_a_section(key: str) -> bool:
    known = key_at(key)
    return known is not None and bool(known.children)

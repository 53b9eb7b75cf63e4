"""A recipe together with its model and the value that each Megatron field ends up with.

The rules of `check` read this, and so does `explain`. A "backend field" here is a field of
Megatron's configuration.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_rl_moe.config.algorithms import AlgorithmConfig
from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.inactive import ENGINE, RESOURCES
from nemo_rl_moe.config.interactions import interactions
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.roles import RoleRecipe, roles_of
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import Finding, InputError, Level, UnsupportedModel
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.source import RANDOM, HubUnavailable, ModelSource, find_model
from nemo_rl_moe.spec.capacity import CacheSize
from nemo_rl_moe.spec.effective import CFG, PIPELINE_LAYOUT, Setting, effective_backend, values_of
from nemo_rl_moe.spec.engine import ENGINE_FIELDS, EngineSpec, engine_class
from nemo_rl_moe.spec.layout import ENDS, Layout, Placement, Pool, stage_sizes

MODEL_KEY = "policy.model_name"
_OVERRIDES_KEY = "policy.hf_config_overrides"
# What cannot be checked if the model's config.json is unavailable.
NEED_THE_SHAPE = (
    "whether the model's family is built",
    "the split of experts, heads, widths and layers",
    "the router",
    "LoRA targets",
    "the context length",
    "the KV cache",
)


@dataclass
class ResolvedConfig:
    """A recipe, with the model that it names and the effective value of every backend field."""

    recipe: LoadedRecipe
    source: ModelSource | None
    backend: dict[str, Setting]
    findings: list[Finding]  # from finding the model and applying model_overrides
    folder: str | None = None
    layout_section: str = CFG  # the section in which the user changes this layout

    @classmethod
    def of(cls, recipe: LoadedRecipe, folder: str | None = None) -> "ResolvedConfig":
        """Resolve a recipe. `folder` holds the model's files, if they have been fetched."""
        source, findings = _find_model(recipe, folder)
        backend, more = effective_backend(recipe, source.model if source else None)
        return cls(recipe, source, backend, findings + more, folder)

    @property
    def settings(self) -> Recipe:
        return self.recipe.settings

    @property
    def algorithm(self) -> AlgorithmConfig:
        return self.recipe.algorithm

    @property
    def model(self) -> Model:
        assert self.source is not None, "only rules that run with a known model may ask for it"
        return self.source.model

    @cached_property
    def fields(self) -> BackendFields:
        return BackendFields.of(values_of(self.backend))

    @property
    def model_overrides(self) -> dict[str, Any]:
        """The fields that override all other keys, with their checked values.

        They are the fields in the recipe's `model_overrides`. If the recipe states a
        `pipeline_model_parallel_layout`, they include the sizes of the first and last pipeline
        stages, which are used in its place.
        """
        stated = [*(self.get(f"{CFG}.model_overrides") or {})]
        if self.get(PIPELINE_LAYOUT):
            stated += ENDS
        return {name: value for name, value in self.fields.values.items() if name in stated}

    @cached_property
    def layout(self) -> Layout:
        """The policy's layout."""
        return Layout.of(self.placement.policy.ranks, self.fields)

    @cached_property
    def placement(self) -> Placement:
        of_roles = [role.resources for role in roles_of(self.recipe) if role.resources]
        return Placement.of(self.settings, of_roles)

    @property
    def left_by_roles(self) -> Pool:
        """The part of the cluster that the policy and its engine divide."""
        cluster = Pool(self.get("cluster.num_nodes"), self.get("cluster.gpus_per_node"))
        return cluster.without(self.placement.roles)

    @cached_property
    def roles(self) -> "dict[str, ResolvedConfig]":
        """The config of each model beside the policy. Its `policy` section is the role's."""
        own_pools, found = iter(self.placement.roles), {}
        for role in roles_of(self.recipe):
            pool = (role.resources and next(own_pools, None)) or self.placement.policy
            recipe = RoleRecipe.of(self.recipe, role, pool.nodes, pool.per_node)
            found[role.name] = ResolvedConfig.of(recipe)
        return found

    @property
    def placement_clause(self) -> str:
        """Where a role runs, for a message."""
        if self.as_role.role.resources:
            return f"on {self.layout} of its own"
        return f"on the policy's ranks, as {self.layout}"

    @property
    def is_a_role(self) -> bool:
        return isinstance(self.recipe, RoleRecipe)

    @property
    def as_role(self) -> RoleRecipe:
        """The recipe of one of another config's `roles`."""
        assert isinstance(self.recipe, RoleRecipe)
        return self.recipe

    @cached_property
    def engine(self) -> EngineSpec:
        return engine_class(self.get("policy.generation.backend")).of(self)

    @cached_property
    def engine_config(self) -> "ResolvedConfig | None":
        """The config of the Megatron model on a non-colocated engine's ranks, if there is one."""
        overrides = engine_class(self.get("policy.generation.backend")).own_overrides(self)
        if overrides is None:
            return None
        if self.fields.mtp.num_layers:  # it samples without those layers
            overrides = [*overrides, f"{CFG}.mtp_num_layers=0"]
        recipe = self.recipe.with_overrides(overrides)
        backend, _ = effective_backend(recipe, self.source.model if self.source else None)
        return ResolvedConfig(recipe, self.source, backend, [], self.folder, layout_section=ENGINE)

    @property
    def bucket_bytes(self) -> int:
        """The size of a weight update's buckets, or 0 if there is no update."""
        if self.engine.shares_weights:
            return 0
        return max(int(self.settings["policy"]["refit_buffer_size_gb"] * 2**30), 1)

    @property
    def stages(self) -> list[int] | None:
        return stage_sizes(
            self.fields.num_layers, self.layout.pp, *(self.fields.values[name] for name in ENDS)
        )

    @cached_property
    def layers(self) -> list[LayerSpec]:
        """The model's layers. The list is shorter than `num_layers` if the model has too few."""
        return self.model.layers(self.fields)

    @property
    def why_no_mtp(self) -> str | None:
        """Why the model of this run has no multi-token-prediction layer to use, as a clause."""
        if not self.model.mtp:
            return families()[self.model.family].why_no_mtp
        is_cut = "num_hidden_layers" in str(self.get(_OVERRIDES_KEY))
        is_cut &= not self.get(MODEL_KEY).startswith(RANDOM)
        if is_cut or self.fields.num_layers != self.model.own_fields.num_layers:
            return (
                "the multi-token-prediction layer reads the output of all the published layers, "
                "and the recipe sets their number"
            )
        return None

    @property
    def cache_size(self) -> CacheSize:
        """The built-in engine's cache size in this layout."""
        longest = self.settings["policy"]["max_total_sequence_length"]
        return CacheSize.of_largest_stage(self.layers, self.stages or [1], self.fields, longest)

    @property
    def longest_sequence(self) -> int:
        """The most tokens in a prompt and its completion, for both the policy and the engine."""
        return self.engine.max_model_len

    @property
    def longest_completion(self) -> int:
        policy = self.settings["policy"]
        room = self.longest_sequence - 1  # a prompt has at least one token
        return min(policy["generation"]["max_new_tokens"] or room, room)

    @cached_property
    def has_turns(self) -> bool:
        return bool(interactions(self.recipe))

    @cached_property
    def has_agents(self) -> bool:
        return any(each.agent for each in interactions(self.recipe))

    @property
    def longest_episode(self) -> int:
        """The most tokens after a prompt. With several turns, they may fill the sequence."""
        return self.longest_sequence - 1 if self.has_turns else self.longest_completion

    @property
    def rollout_size(self) -> int:
        return self.algorithm.sequences_per_step

    @property
    def batch_size(self) -> int:
        """The sequences in an optimizer step."""
        stated = self.settings["policy"]["train_global_batch_size"]
        return stated * self.algorithm.batch_unit if stated else self.rollout_size

    @property
    def cluster_address(self) -> str | None:
        """The address of the Ray cluster to attach to, or None for an embedded Ray or no Ray."""
        if self.settings["cluster"]["in_process"]:
            return None
        address = self.settings["cluster"]["address"] or os.environ.get("RAY_ADDRESS")
        return None if address in (None, "", "local") else address

    def get(self, key: str) -> Any:
        return lookup(self.settings, key)

    def stated(self, key: str) -> bool:
        return lookup(self.recipe.values, key) is not None

    def at(self, key: str, text: str, level: Level = "error") -> Finding:
        """A finding that opens with the key and its value."""
        return self.recipe.finding(level, key, f"{key} = {show(self.get(key))} {text}")

    def at_field(self, name: str, text: str, level: Level = "error") -> Finding:
        """A finding on a backend field. It cites the key that set the field, or that could."""
        setting = self.backend[name]
        if self.layout_section == ENGINE and name in ENGINE_FIELDS:
            key = f"{ENGINE}.{name}"
            origin = "" if self.stated(key) else " (taken from the policy)"
            message = self.recipe.redact(f"{key} = {show(setting.value)}{origin} {text}")
            return Finding(level, key, message, self.recipe.source(RESOURCES if origin else key))
        key = setting.key or f"{CFG}.{name}"
        origin = "" if setting.key else f" ({setting.source})"
        return self.recipe.finding(level, key, f"{key} = {show(setting.value)}{origin} {text}")


def _find_model(
    recipe: LoadedRecipe, folder: str | None
) -> tuple[ModelSource | None, list[Finding]]:
    name, overrides = lookup(recipe.values, MODEL_KEY), lookup(recipe.values, _OVERRIDES_KEY)
    if name is None:
        if any(finding.key in (MODEL_KEY, "policy") for finding in recipe.findings):
            return None, []  # already reported
        return None, [recipe.finding("error", MODEL_KEY, f"{MODEL_KEY} is required.")]
    try:
        source = _with_its_head(find_model(folder or name, overrides), recipe.algorithm)
    except HubUnavailable as error:
        message = (
            f"The shape of {name} is unknown: {error}.\n"
            "  Skipped the rules on experts, heads and all else that needs it. "
            "To check those, name a folder that holds the model's config.json."
        )
        return None, [recipe.finding("warning", MODEL_KEY, message)]
    except InputError as error:
        level: Level = "unsupported" if isinstance(error, UnsupportedModel) else "error"
        changed = f", with {_OVERRIDES_KEY} ({recipe.source(_OVERRIDES_KEY)})," if overrides else ""
        return None, [
            recipe.finding(
                level, MODEL_KEY, f"{MODEL_KEY} = {name}{changed} cannot be used: {error}."
            )
        ]
    findings = list(_unread(recipe, source))
    if private := [
        key for key in source.unread_overrides if recipe.holds_a_secret(f"{_OVERRIDES_KEY}.{key}")
    ]:
        # The config goes into checkpoints and exports, so a secret that the model does not need
        # stays out of it.
        source = find_model(folder or name, _without(overrides, private))
        source = _with_its_head(source, recipe.algorithm)
    return source, findings


def _with_its_head(source: ModelSource, algorithm: AlgorithmConfig) -> ModelSource:
    """Give the model the head that the algorithm needs. Only a scalar one can be a new one."""
    if algorithm.scalar_head:
        return source.with_scalar_head()
    if source.is_classifier:
        raise InputError(
            "it is a sequence classifier, which has no head over the vocabulary. Name a causal "
            "language model"
        )
    return source


def _without(values: dict[str, Any], paths: list[str], prefix: str = "") -> dict[str, Any]:
    """A copy of nested `values` that lacks the keys at these dotted paths."""
    return {
        key: _without(value, paths, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in values.items()
        if f"{prefix}{key}" not in paths
    }


def _unread(recipe: LoadedRecipe, source: ModelSource) -> Iterator[Finding]:
    for name in source.unread_overrides:
        key = f"{_OVERRIDES_KEY}.{name}"
        message = f"{key} has no effect: the {source.model.family} family does not read it."
        is_harmless = key.endswith(".router_aux_loss_coef")
        yield recipe.finding("note" if is_harmless else "warning", key, message)

"""Check a recipe and load its inputs, so that bad input is refused before any worker starts."""

import copy
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl_moe.algorithms.advantages import Estimator
from nemo_rl_moe.chat.completions import CompletionDecoder
from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.checkpoint.hub_commits import recorded_commits
from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.checkpoint.store import newest_unverified
from nemo_rl_moe.checkpoint.warm_start import WarmStart
from nemo_rl_moe.checks.check import overrides_for, require_runnable
from nemo_rl_moe.cluster.gpus import gpu_count, why_no_cuda
from nemo_rl_moe.config.algorithms import AlgorithmConfig
from nemo_rl_moe.config.functions import ESTIMATOR_KEY, LOSS_KEY, CodeRef
from nemo_rl_moe.config.limits import MAX_LOCAL_RANKS
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.roles import REWARD_ROLE
from nemo_rl_moe.data.inputs import Inputs, inputs_of
from nemo_rl_moe.data.prompts import Data, PromptStream
from nemo_rl_moe.data.skipped import require_enough_rows, rows_that_train
from nemo_rl_moe.errors import Finding, InputError, RecipeError
from nemo_rl_moe.models.as_trained import config_as_trained
from nemo_rl_moe.models.source import RANDOM, Commits, at_commits, fetch_folder, is_hub_name
from nemo_rl_moe.models.stored import fingerprint
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.memory import estimate
from nemo_rl_moe.spec.policy_spec import PolicySpec, Schedule
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig
from nemo_rl_moe.trainer.chat_setup import (
    names_a_tokenizer,
    open_chat_format,
    open_data,
)
from nemo_rl_moe.trainer.model_files import ModelFiles
from nemo_rl_moe.trainer.roles import PreparedRole, frozen_weights, prepare_role
from nemo_rl_moe.types import DataPosition, Prompt
from nemo_rl_moe.usercode.roles import require_estimator

logger = logging.getLogger(__name__)

TICK_KEY = "policy.megatron_cfg.scheduler.tick"


@dataclass(frozen=True)
class Prepared:
    """A checked run, ready to start: its resolved config, ranks' spec, tokenizer and data."""

    resolved: ResolvedConfig
    spec: PolicySpec
    chat_format: ChatFormat
    data: Data
    prompts: PromptStream
    validation: list[Prompt]
    prompt_tokens: int | None  # the longest in the first step
    # Taken at the start, as files may be edited later. Empty where no checkpoint needs them.
    inputs: Inputs
    estimator: Estimator | None = None  # the user's own
    warm_start: WarmStart | None = None  # if the model is a checkpoint or an adapter
    hub_commits: Commits = field(default_factory=dict)  # of what came from the hub
    roles: Mapping[str, PreparedRole] = field(default_factory=dict)  # by name

    @property
    def algorithm(self) -> AlgorithmConfig:
        return self.resolved.algorithm

    @property
    def steps(self) -> int:
        """The most steps that the run can take."""
        config = self.algorithm
        rows = len(self.prompts) * config.max_num_epochs
        return min(config.max_num_steps, rows // config.rows_per_step)

    @cached_property
    def base(self) -> str:
        """A cheap fingerprint of the base weights, from a sample of their values."""
        return fingerprint(self.spec.weights, self.algorithm.seed)

    def decoder(self) -> CompletionDecoder:
        return CompletionDecoder(self.chat_format, self.resolved.settings, self.spec.stop_tokens)

    def with_tick(self, tick: str) -> "Prepared":
        """Return a copy whose schedules suit its data, and whose policy's counts in `tick`."""
        rows = rows_that_train(self.resolved.recipe, self.prompts)
        roles = {
            name: replace(role, spec=replace(role.spec, schedule=_schedule(role.resolved, rows)))
            for name, role in self.roles.items()
        }
        spec = replace(self.spec, schedule=_schedule(self.resolved, rows, tick))
        return replace(self, spec=spec, roles=roles)

    def with_data(self, data: Data) -> "Prepared":
        """Return a copy of the run that uses `data`, which holds out different rows."""
        prompts, held_out = data.streams(self.chat_format)
        validation = _validation_prompts(self.resolved, held_out) if self.validation else []
        changed = replace(self, data=data, prompts=prompts, validation=validation)
        return changed.with_tick(self.spec.schedule.tick)


def prepare(
    recipe: LoadedRecipe, training: bool = True, checkpoint: Path | None = None
) -> Prepared:
    """Check and load what a run needs: the cheap checks first, and the weights' download last.

    `checkpoint` is the one that will be evaluated. Training looks in the recipe's own folder.
    """
    resolved = ResolvedConfig.of(recipe)
    findings = require_runnable(resolved)
    _check_devices(resolved)
    return _load_at_recorded_commits(resolved, findings, training, checkpoint)


def fetch_inputs(recipe: LoadedRecipe) -> Prepared:
    """Prepare training on a machine that need not have the run's devices, to fill the caches."""
    resolved = ResolvedConfig.of(recipe)
    return _load_at_recorded_commits(resolved, require_runnable(resolved), True, None)


def _load_at_recorded_commits(
    resolved: ResolvedConfig, findings: list[Finding], training: bool, checkpoint: Path | None
) -> Prepared:
    """Load the run's inputs. With a checkpoint, hub files are read at its recorded commits."""
    saved = checkpoint_folder(resolved) if training else checkpoint
    earlier = newest_unverified(saved) if saved else None
    with at_commits(recorded_commits(earlier)) as commits:
        run = _load(_with_named_tokenizer_fetched(resolved), findings, training, earlier)
    for name, commit in commits.items():
        logger.info(f"Using commit {commit} of {name}.")
    return replace(run, hub_commits=commits)


def _with_named_tokenizer_fetched(resolved: ResolvedConfig) -> ResolvedConfig:
    """Put the folder of a tokenizer from the hub in the place of its name.

    The recipe that is shown and saved keeps the name.
    """
    key = "policy.tokenizer.name"
    if not (names_a_tokenizer(resolved) and is_hub_name(resolved.get(key))):
        return resolved
    try:
        folder = fetch_folder(resolved.get(key), weights=False)
    except InputError as error:
        raise RecipeError([resolved.at(key, f"cannot be used: {error}.")]) from None
    values = copy.deepcopy(resolved.recipe.values)
    values["policy"]["tokenizer"]["name"] = str(folder)
    return replace(resolved, recipe=replace(resolved.recipe, values=values))


def _load(
    resolved: ResolvedConfig, findings: list[Finding], training: bool, earlier: Checkpoint | None
) -> Prepared:
    recipe = resolved.recipe
    custom_loss = _custom_loss(resolved) if training else {}
    estimator = _own_estimator(resolved) if training else None
    folder, warm_start = files = ModelFiles.without_weights(resolved, earlier)
    if folder:
        resolved = ResolvedConfig.of(recipe, str(folder))
        findings = require_runnable(resolved)
    for finding in findings:
        if finding.level == "warning":
            logger.warning(finding)
    if notes := sum(finding.level == "note" for finding in findings):
        keys = "key has" if notes == 1 else "keys have"
        logger.info(f"{notes} stated {keys} no effect here; `check --notes` lists them.")

    chat_format = open_chat_format(resolved, folder, files.source)
    if len(chat_format.hf) > resolved.model.vocab_size:
        message = (
            f"has {resolved.model.vocab_size} tokens, and the tokenizer {len(chat_format.hf)}. Set "
            "policy.tokenizer.name."
        )
        raise RecipeError([resolved.at(MODEL_KEY, message)])
    data = open_data(resolved, chat_format)
    prompts, held_out = data.streams(chat_format)
    prompt_tokens = _check_first_step(resolved, prompts) if training else None
    if training:
        require_enough_rows(recipe, prompts)
    validates = not training or resolved.algorithm.validates
    if validates:
        require_enough_rows(recipe, held_out)
    validation = _validation_prompts(resolved, held_out) if validates else []
    if held_out.skipped:
        logger.warning(f"validation prompts were skipped: {held_out.skipped}.")
    rows = rows_that_train(recipe, prompts)
    roles = {
        name: prepare_role(role, resolved, chat_format.hf, _schedule(role, rows))
        for name, role in resolved.roles.items()
        if training or name == REWARD_ROLE
    }
    files.fetch_weights(resolved)
    spec = replace(_spec(resolved, chat_format, folder, rows), **custom_loss)
    if spec.fields.moe_shard_expert_weights:
        stages = estimate(Case.of(resolved, prompt_tokens))
        spec = replace(spec, gathered_layers=tuple(stage.gathered_layers for stage in stages))
    inputs = (
        inputs_of(data, chat_format) | frozen_weights(roles)
        if resolved.get("checkpointing.enabled") or not training
        else {}
    )
    return Prepared(
        resolved,
        spec,
        chat_format,
        data,
        prompts,
        validation,
        prompt_tokens,
        inputs,
        estimator,
        warm_start,
        roles=roles,
    )


def checkpoint_folder(resolved: ResolvedConfig) -> Path | None:
    """Where the run saves and resumes, or None if checkpointing is off."""
    if not resolved.get("checkpointing.enabled"):
        return None
    default = Path(resolved.get("logger.log_dir")) / "checkpoints"
    return Path(
        os.path.expanduser(resolved.get("checkpointing.checkpoint_dir") or default)
    ).absolute()


def _custom_loss(resolved: ResolvedConfig) -> dict[str, Any]:
    """Load any custom loss, and return the PolicySpec fields that it sets."""
    if not resolved.get(LOSS_KEY):
        return {}
    from nemo_rl_moe.algorithms.custom_loss import inputs_read_by

    named = CodeRef.at(resolved.recipe, LOSS_KEY)
    read = named.load(resolved.recipe, inputs_read_by)
    terms = {
        "loss_fn.reference_policy_kl_penalty": "reference_logprobs",
        "loss_fn.use_importance_sampling_correction": "rollout_logprobs",
    }
    for key, needed in terms.items():
        if resolved.stated(key) and resolved.get(key) and needed not in read:
            message = (
                f"would add nothing: {LOSS_KEY} is the whole loss, and never reads "
                f"inputs.{needed}. Add that term to the function, or turn this off."
            )
            raise RecipeError([resolved.at(key, message)])
    return {"custom_loss": named.code(), "needs_reference": "reference_logprobs" in read}


def _own_estimator(resolved: ResolvedConfig) -> Estimator | None:
    if ":" not in resolved.get(ESTIMATOR_KEY):
        return None
    named = CodeRef.at(resolved.recipe, ESTIMATOR_KEY)
    named.load(resolved.recipe, require_estimator)
    return named.code().load()


def _validation_prompts(resolved: ResolvedConfig, held_out: PromptStream) -> list[Prompt]:
    limit = resolved.algorithm.max_val_rows
    return held_out.draw_evenly(len(held_out) if limit is None else limit)


def _check_devices(resolved: ResolvedConfig) -> None:
    if resolved.cluster_address:
        return
    device = resolved.get("cluster.device")
    if unavailable := resolved.engine.why_unavailable(device):
        message = "cannot run, as {}.\n  {}".format(*unavailable)
        raise RecipeError([resolved.at("policy.generation.backend", message)])
    if device == "cpu":
        if resolved.placement.ranks > MAX_LOCAL_RANKS:
            message = (
                f"would start {resolved.placement.ranks:,} processes here, past the limit of "
                f"{MAX_LOCAL_RANKS}."
            )
            raise RecipeError(
                [resolved.at("cluster.device", f"{message} Try it with `nemo-rl-moe rehearse`.")]
            )
        return
    if shortage := _gpu_shortage(resolved):
        nodes, each = resolved.get("cluster.num_nodes"), resolved.get("cluster.gpus_per_node")
        gpus = "1 GPU" if nodes * each == 1 else f"{nodes * each} GPUs"
        message = (
            f"needs {gpus} ({nodes} x {each}), and {shortage}.\n"
            "  Or name a Ray cluster with cluster.address, try the recipe here with `nemo-rl-moe "
            "rehearse`, or use cluster.device=cpu for a small model."
        )
        raise RecipeError([resolved.at("cluster.device", message)])


def _gpu_shortage(resolved: ResolvedConfig) -> str | None:
    """A clause on why this machine cannot give each rank a GPU, with the fix; None if it can."""
    if reason := why_no_cuda():
        return f"this machine has 0: {reason}"
    if (found := gpu_count()) >= resolved.placement.ranks:
        return None
    if (overrides := overrides_for(resolved, found)) is None:
        return f"this machine has {found}. `nemo-rl-moe plan` finds layouts for fewer GPUs"
    return (
        f"this machine has {found}. To run it here, add\n    {' '.join(overrides)}\n"
        "  With those, `nemo-rl-moe plan` says whether it fits in memory"
    )


def _check_first_step(resolved: ResolvedConfig, prompts: PromptStream) -> int:
    """Refuse data that cannot fill one step. Returns the length of that step's longest prompt."""
    wanted = resolved.algorithm.rows_per_step
    first = prompts.draw(wanted)
    skipped = prompts.skipped
    prompts.position = DataPosition()
    if len(first) < wanted:
        lengths = "policy.max_total_sequence_length or data.max_input_seq_length"
        message = (
            f"cannot be filled: the data has {len(prompts)} rows for {prompts.epochs} epochs, and "
            f"skipped draws were {skipped or 'none'}.\n"
            f"  Lower it, or raise {resolved.algorithm.section}.max_num_epochs, {lengths}."
        )
        if skipped and not first:  # neither a smaller step nor more epochs would help
            message = (
                f"cannot be filled: every row is skipped ({skipped}).\n"
                f"  `nemo-rl-moe data` lists them. For long rows, raise {lengths}."
            )
        raise RecipeError([resolved.at(resolved.algorithm.rows_key, message)])
    if skipped:
        logger.warning(f"the first step skips prompts: {skipped}. `nemo-rl-moe data` lists them.")
    if resolved.get(MODEL_KEY).startswith(RANDOM):
        unknown = prompts.chat_format.hf.unk_token_id
        if odd := next((prompt for prompt in first if unknown in prompt.tokens), None):
            logger.warning(
                f"{odd.place} has characters that the tokenizer lacks. Name a real model in "
                f"{MODEL_KEY}."
            )
    return max(len(prompt.tokens) for prompt in first) if resolved.algorithm.generates else 1


def _schedule(resolved: ResolvedConfig, prompts: int, tick: str | None = None) -> Schedule:
    """The learning-rate schedule of a run that has `prompts` training prompts."""
    config, tick = resolved.algorithm, tick or resolved.get(TICK_KEY)
    drawn, ticks_a_rollout = config.rows_drawn_per_step, 1
    if tick == "optimizer_step":
        drawn, ticks_a_rollout = config.rows_per_step, resolved.rollout_size // resolved.batch_size
    rollouts = min(config.max_num_steps, prompts * config.max_num_epochs // drawn)
    return Schedule(tick, max(rollouts, 1) * config.passes * ticks_a_rollout)


def _spec(
    resolved: ResolvedConfig, chat_format: ChatFormat, folder: Path | None, prompts: int
) -> PolicySpec:
    assert resolved.source is not None
    generation = resolved.settings["policy"]["generation"]
    stop_tokens = frozenset(generation["stop_token_ids"] or ())
    if not generation["ignore_eos"]:
        stop_tokens |= chat_format.stop_tokens(resolved.has_turns)
    spec = PolicySpec.of(resolved, folder, _schedule(resolved, prompts), stop_tokens)
    if generation["stop_strings"] or resolved.has_agents:
        spec = replace(spec, tokenizer=chat_format.hf.backend_tokenizer)
    if not resolved.engine.uses_megatron_model:
        spec = replace(spec, hf_config=_hf_config(resolved, resolved.source.config))
    return spec


def _hf_config(resolved: ResolvedConfig, config: Mapping[str, Any]) -> dict[str, Any]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    as_trained, _ = config_as_trained(config, resolved.fields)
    whole = as_trained | resolved.engine.extra_hf_config(resolved)
    return whole | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[whole["model_type"]]]}

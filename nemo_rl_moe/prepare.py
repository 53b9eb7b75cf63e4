"""Everything that can refuse a run, done before any worker starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nemo_rl_moe.batch import Prompt
from nemo_rl_moe.cluster.gpus import gpu_shortage
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.data.prompts import Position, PromptStream, open_prompts
from nemo_rl_moe.data.tokenizer import ChatTokenizer
from nemo_rl_moe.errors import InputError, RecipeError
from nemo_rl_moe.models.source import RANDOM, fetch_folder
from nemo_rl_moe.models.stored import StoredWeights, fingerprint
from nemo_rl_moe.models.tensors import tensor_shapes
from nemo_rl_moe.plan.check import require_runnable
from nemo_rl_moe.plan.plan import MODEL_KEY, Plan
from nemo_rl_moe.plan.spec import PolicySpec, Schedule

TICK_KEY = "policy.megatron_cfg.scheduler.tick"


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    spec: PolicySpec
    tokenizer: ChatTokenizer
    prompts: PromptStream
    validation: list[Prompt]
    steps: int  # at most
    prompt_tokens: int | None  # the longest in the first step

    @cached_property
    def base(self) -> str:
        """Tells one set of base weights from another."""
        return fingerprint(self.spec.weights, self.plan.get("grpo.seed"))


def prepare(recipe: LoadedRecipe, say: Callable[[str], None], training: bool = True) -> Prepared:
    """The cheap checks come first, and the download of the weights last."""
    plan = Plan.of(recipe)
    findings = require_runnable(plan)
    _check_devices(plan)
    folder = model_folder(plan, weights=False)
    if folder:
        plan = Plan.of(recipe, str(folder))
        findings = require_runnable(plan)
    for finding in findings:
        if finding.level == "warning":
            say(f"warning: {finding}")
    if notes := sum(finding.level == "note" for finding in findings):
        say(f"{notes} stated keys have no effect here; `check --notes` lists them.")

    tokenizer, grpo = ChatTokenizer(recipe, folder), plan.settings["grpo"]
    if len(tokenizer.hf) > plan.model.vocab_size:
        message = (
            f"has {plan.model.vocab_size} tokens, and the tokenizer {len(tokenizer.hf)}. Set policy.tokenizer.name."
        )
        raise RecipeError([plan.at(MODEL_KEY, message)])
    prompts, held_out = open_prompts(recipe, tokenizer, lambda text: say(f"warning: {text}"))
    prompt_tokens = _check_first_step(plan, prompts, say) if training else None
    validates = not training or grpo["val_period"] > 0 or grpo["val_at_start"] or grpo["val_at_end"]
    limit = len(held_out) if grpo["max_val_samples"] is None else grpo["max_val_samples"]
    validation = held_out.draw(limit if validates else 0)
    if held_out.skipped:
        say(f"warning: validation prompts were skipped: {held_out.skipped}.")

    if folder:
        model_folder(plan, weights=True)
        StoredWeights(folder, plan.model).verify(tensor_shapes(plan.model, plan.fields))
    steps = min(grpo["max_num_steps"], len(prompts) * grpo["max_num_epochs"] // grpo["num_prompts_per_step"])
    return Prepared(
        plan, _spec(plan, tokenizer, folder, len(prompts)), tokenizer, prompts, validation, steps, prompt_tokens
    )


def _check_devices(plan: Plan) -> None:
    if plan.get("cluster.device") == "cpu" or plan.cluster_address:
        return
    if shortage := gpu_shortage(plan.layout.ranks):
        nodes, each = plan.get("cluster.num_nodes"), plan.get("cluster.gpus_per_node")
        message = (
            f"needs {nodes * each} GPU{'s' * (nodes * each > 1)} ({nodes} x {each}), and {shortage}.\n"
            "  Or name a Ray cluster with cluster.address, try the recipe here with `nemo-rl-moe rehearse`, "
            "or use cluster.device=cpu for a small model."
        )
        raise RecipeError([plan.at("cluster.device", message)])


def model_folder(plan: Plan, weights: bool) -> Path | None:
    name = plan.get(MODEL_KEY)
    try:
        return None if name.startswith(RANDOM) else fetch_folder(name, weights)
    except InputError as error:
        raise RecipeError([plan.at(MODEL_KEY, f"cannot be used: {error}.")]) from None


def _check_first_step(plan: Plan, prompts: PromptStream, say: Callable[[str], None]) -> int:
    """Returns its longest prompt's length."""
    wanted = plan.get("grpo.num_prompts_per_step")
    first, skipped, prompts.position = prompts.draw(wanted), prompts.skipped, Position()
    if len(first) < wanted:
        raise RecipeError(
            [
                plan.at(
                    "grpo.num_prompts_per_step",
                    f"cannot be filled: the data has {len(prompts)} rows for {prompts.epochs} epochs, and "
                    f"skipped draws were {skipped or 'none'}.\n  Lower it, or raise grpo.max_num_epochs, "
                    "policy.max_total_sequence_length or data.max_input_seq_length.",
                )
            ]
        )
    if skipped:
        say(f"warning: the first step skips prompts: {skipped}. `nemo-rl-moe data` lists them.")
    unknown = prompts.tokenizer.hf.unk_token_id
    if plan.get(MODEL_KEY).startswith(RANDOM) and (odd := next((p for p in first if unknown in p.tokens), None)):
        say(f"warning: {odd.place} has characters that the tokenizer lacks. Name a real model in {MODEL_KEY}.")
    return max(len(prompt.tokens) for prompt in first)


def schedule_of(plan: Plan, prompts: int, tick: str) -> Schedule:
    """The schedule of a run over so many training prompts."""
    grpo = plan.settings["grpo"]
    drawn, ticks_a_rollout = grpo["num_prompts_per_step"], 1
    if tick == "optimizer_step":
        ticks_a_rollout = plan.rollout_size // plan.batch_size
    elif grpo["use_dynamic_sampling"]:
        drawn = max(int(drawn * grpo["batch_multiplier"]), drawn)
    rollouts = min(grpo["max_num_steps"], prompts * grpo["max_num_epochs"] // drawn)
    return Schedule(tick, max(rollouts, 1) * ticks_a_rollout)


def _spec(plan: Plan, tokenizer: ChatTokenizer, folder: Path | None, prompts: int) -> PolicySpec:
    assert plan.source is not None
    generation = plan.settings["policy"]["generation"]
    stop_tokens = frozenset(generation["stop_token_ids"] or ())
    if not generation["ignore_eos"]:
        stop_tokens |= tokenizer.end_tokens(plan.source.config, folder)
    spec = PolicySpec.of(plan, folder, schedule_of(plan, prompts, plan.get(TICK_KEY)), stop_tokens)
    return replace(spec, tokenizer=tokenizer.hf.backend_tokenizer) if generation["stop_strings"] else spec

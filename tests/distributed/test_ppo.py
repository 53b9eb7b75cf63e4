"""PPO against a plain implementation on Transformers' models, in every layout, and resumed."""

import copy

import numpy as np
import pytest
import torch

from nemo_rl_moe.checkpoint.base import seeded_normal
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.tensors import SCORE
from nemo_rl_moe.rehearse.compare import difference, trace
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.launch import launch
from tests.support.commands import run
from tests.support.rig import CFG, ONE, laid_out
from tests.support.runs import assert_close, stored_tensors
from tests.support.tiny_models import hf_logprobs

SMALL = [
    "ppo.num_prompts_per_step=4",
    "ppo.num_generations_per_prompt=3",
    "ppo.max_num_steps=3",
    "ppo.policy_training_start_step=0",
    "ppo.val_period=0",
    "ppo.val_at_end=false",
    "loss_fn.entropy_coeff=0",
    "policy.train_global_batch_size=null",
    "value_loss_fn.cliprange=0.05",
    "policy.hf_config_overrides.initializer_range=0.1",
    "value.hf_config_overrides.initializer_range=0.1",
    "policy.max_total_sequence_length=24",
    "policy.sequence_packing.train_mb_tokens=25",
    "policy.generation.max_new_tokens=6",
]
TURNS = ["data.train.environment=tests.support.agents:Digits", "data.train.num_workers=1"]
KL_IN_REWARD = ["loss_fn.use_kl_in_reward=true", "loss_fn.reference_policy_kl_penalty=0.3"]


def for_both(*overrides):
    return [*overrides, *(each.replace("policy.", "value.", 1) for each in overrides)]


# Adam would turn rounding in a gradient near 0 into a whole step.
SGD = for_both(
    f"{CFG}.optimizer.optimizer=sgd",
    f"{CFG}.optimizer.sgd_momentum=0",
    f"{CFG}.optimizer.weight_decay=0",
    f"{CFG}.optimizer.lr=0.02",
    f"{CFG}.optimizer.use_distributed_optimizer=false",
    f"{CFG}.freeze_moe_router=false",
    "policy.max_grad_norm=1e9",
)
LORA = for_both(
    f"{CFG}.peft.enabled=true", f"{CFG}.peft.dim=4", f"{CFG}.peft.lora_B_init_method=xavier"
)


def recipe(rig, *overrides, policy=ONE, critic=ONE):
    if policy.ranks > rig.ranks:
        pytest.skip(f"needs {policy.ranks} ranks, and there are {rig.ranks}")
    of_critic = [each.replace("policy.", "value.", 1) for each in laid_out(critic)]
    layouts = [*of_critic, *laid_out(policy), f"cluster.device={rig.device}"]
    return read_recipe("quickstart-ppo", [*SMALL, *layouts, *overrides])


class PlainPPO:
    """PPO with two epochs and a KL in the reward, one sequence at a time, in float64."""

    def __init__(self, policy, critic, head):
        self.policy, self.reference = (copy.deepcopy(policy).double() for _ in range(2))
        self.backbone, self.head = copy.deepcopy(critic).base_model.double(), head.double()
        self.head.requires_grad_()

    def values(self, prompt, tokens):
        hidden = self.backbone(torch.tensor([[*prompt, *tokens]])).last_hidden_state
        return hidden[0, len(prompt) - 1 : -1] @ self.head[0]

    def of_all(self, function, episodes):
        return torch.cat(
            [function(prompt, e.tokens.tolist())[e.loss_mask.tolist()] for prompt, e in episodes]
        )

    def step(self, rollout, trains_the_policy):
        episodes = [(g.prompt.tokens.tolist(), e) for g in rollout.groups for e in g.episodes]
        lengths = [episode.num_loss_tokens for _, episode in episodes]

        def logprobs(model):
            return self.of_all(lambda *each: hf_logprobs(model, *each), episodes)

        with torch.no_grad():
            old, old_values = logprobs(self.policy), self.of_all(self.values, episodes)
            gap = (logprobs(self.reference) - old).double()
            rewards = -0.3 * (gap.exp() - 1 - gap)
        ends = np.cumsum(lengths) - 1
        rewards[ends] += torch.tensor(np.concatenate([g.rewards for g in rollout.groups]))
        advantages, later, next_value = torch.zeros_like(rewards), 0, 0
        for t in reversed(range(len(rewards))):
            if t in ends:
                later = next_value = 0
            later = advantages[t] = rewards[t] + next_value - old_values[t] + 0.95 * later
            next_value = old_values[t]
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / advantages.std()

        def critic_loss():
            values = self.of_all(self.values, episodes)
            clipped = old_values + (values - old_values).clamp(-0.05, 0.05)
            return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean() / 2

        def policy_loss():
            ratio = (logprobs(self.policy) - old).exp()
            return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()

        metrics = descend(critic_loss, [*self.backbone.parameters(), self.head], "train/critic")
        if trains_the_policy:
            metrics |= descend(policy_loss, list(self.policy.parameters()), "train")
        return metrics | {"train/critic/returns_mean": returns.mean().item()}


def descend(loss_of, parameters, prefix):
    losses, norms = [], []
    for _ in range(2):
        gradients = torch.autograd.grad(loss := loss_of(), parameters)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter -= 0.02 * gradient
        losses.append(loss.item())
        norms.append(torch.cat([each.flatten() for each in gradients]).norm().item())
    return {f"{prefix}/loss": np.mean(losses), f"{prefix}/grad_norm": np.mean(norms)}


@pytest.mark.rotating(core=["turns"])
@pytest.mark.parametrize("more", [[], TURNS], ids=["one turn", "turns"])
def test_three_steps_are_those_of_a_plain_ppo(rig, tiny, tmp_path, more):
    models = [tiny.override("qwen3"), f"value.model_name={tiny.folder('llama')}"]
    warm_up = ["ppo.policy_training_start_step=1", f"logger.log_dir={tmp_path}"]
    steps = []
    launch(
        recipe(rig, *models, *SGD, *KL_IN_REWARD, *warm_up, *more),
        rig.cluster,
        lambda metrics, rollout, _: steps.append((metrics, rollout)),
        quiet=True,
    )
    critic = tiny.model("llama")
    head = seeded_normal(42, SCORE, (1, critic.config.hidden_size), 0.1)
    plain = PlainPPO(tiny.model("qwen3"), critic, head)
    episodes = [each for _, rollout in steps for group in rollout.groups for each in group.episodes]
    assert any(not each.loss_mask.all() for each in episodes) == bool(more)
    assert "train/grad_norm" not in steps[0][0]
    assert steps[2][0]["train/kl"] > 1e-3
    assert steps[1][0]["train/clip_fraction"] > 0 < steps[0][0]["train/critic/vf_clipfrac"]
    for metrics, rollout in steps:
        expected = plain.step(rollout, trains_the_policy=rollout.step > 1)
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, 1e-4, 1e-5)


@pytest.mark.rotating(core=["tp-ep and pp"])
@pytest.mark.parametrize(
    ("policy", "critic", "more"),
    [
        pytest.param(Layout(2, tp=2, ep=2), Layout(2, pp=2), KL_IN_REWARD, id="tp-ep and pp"),
        pytest.param(Layout(2, pp=2), Layout(2, cp=2, ep=2), LORA, id="pp and cp-ep, lora"),
        pytest.param(
            Layout(2, cp=2),
            Layout(2, tp=2),
            ["policy.router_replay.enabled=true", "value.hf_config_overrides.num_hidden_layers=3"],
            id="cp and tp, replay",
        ),
        pytest.param(
            Layout(2),
            Layout(2),
            ["policy.train_global_batch_size=6", "value.train_global_batch_size=4"],
            id="dp, several batches",
        ),
    ],
)
def test_a_layout_gives_one_ranks_numbers(rig, policy, critic, more):
    overrides = [*SGD, *more, "ppo.max_num_steps=2"]
    expected = trace(recipe(rig, *overrides), rig.cluster)
    found = trace(recipe(rig, *overrides, policy=policy, critic=critic), rig.cluster)
    assert difference(expected, found).agrees, difference(expected, found)
    assert any(shard.name == SCORE for shard in found.gradients[0])


def saving(rig, folder, *overrides, **layouts):
    schedule = for_both(
        f"{CFG}.scheduler.lr_warmup_iters=9", f"{CFG}.scheduler.lr_warmup_init=1e-4"
    )
    stated = ["checkpointing.enabled=true", "checkpointing.save_period=1", *schedule, *KL_IN_REWARD]
    stated += ["ppo.policy_training_start_step=1", f"logger.log_dir={folder}"]
    steps = launch(recipe(rig, *stated, *overrides, **layouts), rig.cluster, quiet=True)
    return [{k: v for k, v in step.items() if not k.startswith("timing/")} for step in steps]


def both_models(folder):
    step = folder / "checkpoints/step_3"
    of_critic = stored_tensors(step / "critic")
    assert f"weight/{SCORE}" in of_critic
    return stored_tensors(step) | {f"critic {key}": values for key, values in of_critic.items()}


@pytest.mark.rotating(core=["whole"])
@pytest.mark.parametrize(
    "more",
    [
        pytest.param([], id="whole"),
        pytest.param([*LORA, "checkpointing.async_save=true"], id="lora, saved in the background"),
        pytest.param(
            ["ppo.async_ppo.enabled=true", "loss_fn.use_importance_sampling_correction=true"],
            id="asynchronous",
        ),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(rig, tmp_path, more):
    whole, parted = tmp_path / "whole", tmp_path / "parted"
    expected = saving(rig, whole, *more)
    # The schedules count passes: the policy's begins after the critic's warm-up.
    assert expected[1]["train/lr"] == pytest.approx(expected[0]["train/critic/lr"])
    found = [*saving(rig, parted, *more, "ppo.max_num_steps=2"), *saving(rig, parted, *more)]
    assert found == expected
    assert_close(both_models(parted), both_models(whole), atol=0)


@pytest.mark.rotating
def test_it_resumes_in_other_layouts(rig, tmp_path):
    whole, parted = tmp_path / "whole", tmp_path / "parted"
    saving(rig, whole, *SGD)
    saving(rig, parted, *SGD, "ppo.max_num_steps=2", policy=Layout(2), critic=Layout(2, tp=2))
    own_gpus = ["cluster.gpus_per_node=3", "value.resources.gpus_per_node=2"]
    saving(rig, parted, *SGD, *own_gpus, critic=Layout(2, pp=2))
    assert_close(both_models(parted), both_models(whole), atol=1e-5)


@pytest.mark.rotating
def test_the_critic_is_verified_and_pruned_with_the_policy(rig, tmp_path):
    saving(rig, tmp_path, "checkpointing.keep_top_k=2")
    checkpoints = tmp_path / "checkpoints"
    assert sorted(path.name for path in checkpoints.glob("step*")) == ["step_2", "step_3"]
    with pytest.raises(InputError, match="step_3/critic belongs to another model"):
        saving(rig, tmp_path, "value.hf_config_overrides.num_hidden_layers=3")
    run("export", checkpoints, tmp_path / "policy")
    assert (
        "only the critic"
        in run("export", checkpoints / "step_3/critic", tmp_path / "x", status=2).output
    )

    with (checkpoints / "step_3/critic/rank_0.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")
    assert [step["step"] for step in saving(rig, tmp_path)] == [3]


@pytest.mark.rotating
def test_the_raw_reward_needs_no_critic(rig):
    (step,) = trace(
        recipe(rig, "ppo.adv_estimator.name=raw_reward", "value=null", "ppo.max_num_steps=1"),
        rig.cluster,
    ).metrics
    assert step["train/grad_norm"] > 0
    assert step["train/advantage_min"] < 0 < step["train/advantage_max"]
    assert not any("critic" in name for name in step)


@pytest.mark.rotating
def test_a_step_in_which_no_episode_has_loss_changes_nothing(rig):
    all_cut = ["ppo.overlong_filtering=true", "policy.generation.ignore_eos=true"]
    (step,) = trace(
        recipe(rig, *all_cut, *KL_IN_REWARD, "ppo.max_num_steps=1"), rig.cluster
    ).metrics
    assert step["train/grad_norm"] == step["train/critic/grad_norm"] == 0

"""The ways in which a run fails, each as a rule over its metrics so far.

A rule goes by the metrics that are logged, whatever the algorithm, and says whether its symptom is
present at the latest step. docs/diagnosing.md gives the thresholds.
"""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from nemo_rl_moe.metrics.curves import Curve, Curves, headline

_FEW, _SEVERAL, _MANY = 3, 5, 25  # steps
STEPS_NEEDED = _SEVERAL  # by most rules
_REWARD = "train/reward"
_FLAT_GROUPS = "train/groups_without_signal"
_MASKED = "train/logprob_error_masked"
_SOLVED = 0.8  # of a reward between 0 and 1
_SHORT_TOKENS = 16
_SPIKE, _NORMS_COMPARED = 20, 50  # a spike is so many times the median of so many steps
_USUAL_VALIDATION_ROWS = 256  # for a log that lacks their number
_LOWER_THE_RATE = "lower policy.megatron_cfg.optimizer.lr"


class Symptom(NamedTuple):
    since: int  # the step
    evidence: str
    advice: str


def _seeks_reward(curves: Curves) -> bool:
    return headline(curves.steps[-1]) == "reward"


def _has_learned(curves: Curves) -> bool:
    """Whether the reward has risen by much more than episodes differ from one another."""
    reward = curves[_REWARD]
    return reward.mean(_FEW) - reward.first > 2 * curves["train/reward_std"].mean(_FEW) + 1e-9


def _is_solved(curves: Curves) -> bool:
    """Whether the reward is about as high as it can be. One within [0, 1] is taken to end at 1."""
    reward = curves[_REWARD]
    now = reward.mean(_SEVERAL)
    if not (reward.first >= 0 and 0 <= now <= 1):
        return _has_learned(curves) and not _unearned_reward(curves)
    return now >= _SOLVED and not _unearned_reward(curves)


def _unearned_reward(curves: Curves) -> str | None:
    """The name of one of several rewards that has stayed at 0, as accuracy can beside a format.

    One that has been negative is a penalty, for which 0 is the best.
    """
    for name in curves.steps[-1]:
        if name.startswith(f"{_REWARD}/"):
            part = curves[name]
            if part.first == part.mean(_FEW) == part.peak(1, -1).value == 0:
                return name.removeprefix(f"{_REWARD}/")
    return None


def unscored(curves: Curves) -> Symptom | None:
    for split, window in (("train", _FEW), ("validation", 1)):
        curve = curves[f"{split}/unscored"]
        if (share := curve.mean(window)) >= 0.1:
            return Symptom(
                curve.since(window, lambda each: each >= 0.1),
                f"{share:.0%} of the episodes are unscored ({curve.name}), so they count in no "
                "loss and no mean.",
                "Mend the reward, environment or agent that fails; messages.jsonl has its first "
                "error. Where the failure is the model's fault, state a failure_score.",
            )
    return None


def mismatch(curves: Curves) -> Symptom | None:
    """It must last for some steps, as one unlikely token can make a step's mean huge."""
    error = curves["train/token_mult_prob_error"]
    is_stale = curves["train/trajectory_age_max"].mean(1) > 0
    for limit, window in ((2.0, _SEVERAL), (1.2, _MANY)) if is_stale else ((1.1, _FEW),):
        if len(error) >= window and min(error.values[-window:]) > limit:
            break
    else:
        return _masked_mismatch(curves)
    evidence = (
        "The engine and the trainer give the same tokens different probabilities: "
        f"{error.name} is {error.median(window):.3g}, where 1 is agreement."
    )
    advice = "Run `diagnose RECIPE --mismatch`, which finds the cause."
    if (routes := curves["train/routing_disagreement"].mean(1)) >= 0.01:
        evidence += f" They choose different experts for {routes:.0%} of the tokens in a layer."
    if (keys := curves["train/indexer_disagreement"].mean(1)) >= 0.01:
        evidence += f" Their indexers differ in {keys:.0%} of the keys that they choose."
    if is_stale:
        advice = f"Let the rollouts run fewer steps ahead, or {_LOWER_THE_RATE}. {advice}"
    return Symptom(error.steps[-window], evidence, advice)


def _masked_mismatch(curves: Curves) -> Symptom | None:
    """An episode that is masked for its error is left out of the mean error, which looks sound."""
    masked = curves[_MASKED]
    if not (share := masked.mean(_FEW)) >= 0.5:
        return None
    return Symptom(
        masked.since(_FEW, lambda each: each >= 0.5),
        f"{share:.0%} of the episodes get no loss, as the engine and the trainer disagree on them "
        f"by more than seq_logprob_error_threshold ({masked.name}).",
        "Run `diagnose RECIPE --mismatch`, which finds the cause, or raise that threshold.",
    )


def gradient_spike(curves: Curves) -> Symptom | None:
    norms = curves["train/grad_norm"]
    now = norms.mean(1)
    if now == math.inf or curves["train/skipped_steps"].mean(1) > 0:
        return Symptom(
            curves.steps[-1]["step"],
            "The gradient was not finite, so an update was skipped.",
            f"Look for a division by 0 in a custom loss or estimator, or {_LOWER_THE_RATE}.",
        )
    before = norms.values[-_NORMS_COMPARED - 1 : -1]
    # Where few groups have a signal, each one that does stands out.
    if not now > _SPIKE * min(before, default=now) or curves[_FLAT_GROUPS].median(_SEVERAL) >= 0.9:
        return None
    # A model that has mostly learned its task gets its gradient from rare episodes, in bursts.
    height = 5 * _SPIKE if _has_learned(curves) or _is_solved(curves) else _SPIKE
    before = sorted(each for each in before if 0 < each < math.inf)
    if len(before) < _FEW or now < height * (usual := statistics.median(before)):
        return None
    if now < 5 * before[len(before) * 9 // 10]:  # such jumps are this run's habit
        return None
    return Symptom(
        norms.steps[-1],
        f"{norms.name} jumped to {now:.3g}, from a median of {usual:.3g}.",
        "Look at that step's samples for an outlying reward or row. If the run is worse since, "
        f"resume from an earlier checkpoint, and {_LOWER_THE_RATE} or policy.max_grad_norm.",
    )


def truncation(curves: Curves) -> Symptom | None:
    rate, length = curves["train/truncation_rate"], curves["train/mean_gen_tokens_per_sample"]
    if not (now := rate.mean(_SEVERAL)) >= 0.4 or _is_solved(curves):
        return None
    # A limit of a few tokens is often a way to fix the answer's length. It is a fault only if the
    # completions have outgrown it, or if next to none has ever ended and all score alike.
    has_outgrown = rate.first < min(0.4, now - 0.25)
    is_starved = min(rate.first, now) >= 0.9 and curves["train/reward_std"].mean(_SEVERAL) < 0.05
    if length.mean(_SEVERAL) < _SHORT_TOKENS and not (has_outgrown or is_starved):
        return None
    change = f", up from {rate.first:.0%}" if rate.first < now - 0.1 else ""
    return Symptom(
        rate.since(_SEVERAL, lambda each: each >= 0.4),
        f"{now:.0%} of the completions are cut off at the length limit{change}.",
        "If the samples stop before their answer, raise policy.generation.max_new_tokens and "
        "policy.max_total_sequence_length. If they ramble, check the stop tokens, or penalise "
        "length with grpo.reward_shaping.",
    )


def entropy_collapse(curves: Curves) -> Symptom | None:
    entropy, reward = curves["train/approx_entropy"], curves[_REWARD]
    # A step whose episodes are all masked measures no entropy, and logs 0.
    if not (entropy and _seeks_reward(curves)) or curves[_MASKED].mean(1) == 1:
        return None
    now, first = entropy.mean(_FEW), max(entropy.first, entropy.values[0])
    if not now < first / 10 or _has_learned(curves) or _is_solved(curves):
        return None
    return Symptom(
        entropy.since(_FEW, lambda each: each < first / 10),
        f"The entropy fell from {first:.3g} to {now:.2g} while the reward is only "
        f"{reward.mean(_FEW):.3g}, so the model has stopped exploring.",
        f"Go back to a checkpoint from before, and {_LOWER_THE_RATE}, or raise "
        "loss_fn.ratio_clip_max, entropy_coeff or reference_policy_kl_penalty.",
    )


def no_signal(curves: Curves) -> Symptom | None:
    if _seeks_reward(curves) and curves[_FLAT_GROUPS].mean(_SEVERAL) >= 0.95:
        return _flat_groups(curves)
    norms, spread = curves["train/grad_norm"], curves["train/reward_std"]
    if _seeks_reward(curves) and spread.mean(_SEVERAL) < 1e-9:
        since = spread.steps[-_SEVERAL]
        evidence = f"Every episode has had the reward {curves[_REWARD].mean(1):.3g}"
    elif norms.mean(_SEVERAL) == 0:
        since, evidence = norms.steps[-_SEVERAL], "The gradient has been exactly 0"
    else:
        return None
    if _is_solved(curves) and since > 1:
        return None
    advice = (
        "See with the `data` command which tokens have loss, and what the rewards give. A mask or "
        "a loss of your own may also leave no gradient."
    )
    return Symptom(since, f"{evidence} for {_SEVERAL} steps, so nothing is learned.", advice)


def _flat_groups(curves: Curves) -> Symptom | None:
    flat, reward = curves[_FLAT_GROUPS], curves[_REWARD]
    if curves["train/groups_dropped"].mean(_SEVERAL) > 0:
        return None  # dynamic sampling replaces the groups that it drops
    # Groups of one episode never vary, and a baseline over the whole batch does not need them to.
    compares_groups = flat.first == 1 and curves["train/advantage_max"].median(_SEVERAL) > 0
    if compares_groups and curves["train/reward_std"].mean(_SEVERAL) > 0:
        return None
    has_learned = _has_learned(curves)
    was_too_easy = flat.steps[0] == 1 and flat.first >= 0.95 and not has_learned
    window = _MANY if has_learned else _SEVERAL
    if not (share := flat.mean(window)) >= 0.95 or (_is_solved(curves) and not was_too_easy):
        return None
    groups = "any group" if share == 1 else f"{share:.0%} of the groups"
    evidence = (
        f"The rewards have not varied within {groups} for {window} steps (the mean is "
        f"{reward.mean(window):.3g}), so {'nothing' if share == 1 else 'little'} is learned."
    )
    if name := _unearned_reward(curves):
        evidence += f" The reward {name} stays at 0."
    advice = (
        "Read samples.jsonl. If the completions differ, the reward is wrong or the prompts are too "
        "hard or too easy: try a right and a wrong answer with `data --score`. If they are alike, "
        f"raise the temperature, or go back to an earlier checkpoint and {_LOWER_THE_RATE}."
    )
    return Symptom(flat.since(window, lambda each: each >= 0.95), evidence, advice)


def expert_collapse(curves: Curves) -> Symptom | None:
    unused, busiest = curves["train/experts_unused"], curves["train/expert_load_max"]
    crowded = max(2 * busiest.first, 4.0)
    if (share := unused.mean(_SEVERAL)) >= 0.5:
        since = unused.since(_SEVERAL, lambda each: each >= 0.5)
        evidence = f"{share:.0%} of the experts get no token; at first {unused.first:.0%} got none."
    elif (load := busiest.mean(_SEVERAL)) >= crowded:
        since = busiest.since(_SEVERAL, lambda each: each >= crowded)
        evidence = (
            f"The busiest expert gets {load:.1f} times its layer's mean load, up from "
            f"{busiest.first:.1f}."
        )
    else:
        return None
    advice = (
        "If the samples are all alike, mend that first. Otherwise set "
        "policy.megatron_cfg.freeze_moe_router=true, or balance the load with "
        f"moe_router_load_balancing_type and moe_aux_loss_coeff, or {_LOWER_THE_RATE}."
    )
    return Symptom(since, evidence, advice)


def _setback(
    curve: Curve, sign: int, window: int, share: float, noise: Callable[[float], float]
) -> tuple[int, str] | None:
    """Find out since when a curve is worse than its best, by more than chance explains.

    `sign` is 1 where higher is better. The loss must be `share` of the curve's size, and `noise`
    gives the standard deviation of one value at a level.
    """
    best, now = curve.peak(window, sign), curve.mean(window)
    loss = sign * (best.value - now)
    if not loss > share * max(abs(curve.first), abs(best.value)):
        return None
    # The best and the worst of n values of pure noise are about so many deviations apart.
    spread = max(2 * math.sqrt(2 * math.log(len(curve))), 3)
    if not loss > spread * noise((best.value + now) / 2) / math.sqrt(window):
        return None
    since = curve.since(window, lambda each: sign * (best.value - each) >= loss / 2)
    verb = "fell" if sign > 0 else "rose"
    return since, f"{curve.name} {verb} from {best.value:.3g} at step {best.step} to {now:.3g}."


def reward_falls(curves: Curves) -> Symptom | None:
    reward = curves[_REWARD]
    if not _seeks_reward(curves):
        return None
    if found := _setback(reward, 1, 2 * _SEVERAL, 0.5, lambda _: reward.noise()):
        advice = "Unless the prompts have become harder, resume from a checkpoint near the best"
        return Symptom(*found, f"{advice} step, and {_LOWER_THE_RATE}.")
    return None


def loss_rises(curves: Curves) -> Symptom | None:
    if _seeks_reward(curves):  # a policy gradient's loss does not measure progress
        return None
    loss = curves[f"train/{headline(curves.steps[-1])}"]
    if found := _setback(loss, -1, _SEVERAL, 0.5, lambda _: loss.noise()):
        advice = "Unless the data has changed, resume from a checkpoint near the best step"
        return Symptom(*found, f"{advice}, and {_LOWER_THE_RATE}.")
    return None


def validation_falls(curves: Curves) -> Symptom | None:
    accuracy, rows = curves["validation/accuracy"], curves["validation/rows"]
    count = max(rows.values[-1], 1) if rows else _USUAL_VALIDATION_ROWS

    def sampling_noise(level: float) -> float:
        spread = curves["train/reward_std"].mean(1)
        if 0 <= level <= 1:
            spread = math.sqrt(level * (1 - level))
        return spread / math.sqrt(count)

    if accuracy:
        found = _setback(accuracy, 1, 1, 0.05, sampling_noise)
    else:
        found = _setback(curves["validation/loss"], -1, 1, 0.1, lambda _: 0.0)
    advice = (
        "Use the best checkpoint; `eval --against` compares two. If training still improves, the "
        "model overfits its data or exploits the reward: read the samples, and add data or stop "
        "earlier."
    )
    return Symptom(*found, advice) if found else None


# A rule's name is its findings' kind. Of those that begin at one step, causes come before effects.
RULES: tuple[Callable[[Curves], Symptom | None], ...] = (
    unscored,
    mismatch,
    gradient_spike,
    truncation,
    entropy_collapse,
    no_signal,
    expert_collapse,
    reward_falls,
    loss_rises,
    validation_falls,
)

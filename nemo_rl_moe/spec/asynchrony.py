"""How far a recipe lets generation run ahead of training, and in which order steps take groups."""

from dataclasses import dataclass

from nemo_rl_moe.config.algorithms import ALGORITHMS
from nemo_rl_moe.config.inactive import ASYNC_RL
from nemo_rl_moe.config.keys import leaves, lookup
from nemo_rl_moe.config.schema.run import Recipe

AGE, IN_FLIGHT = "max_trajectory_age_steps", "in_flight_weight_updates"  # under an `async_key`
RECOMPUTE = "recompute_kv_cache_after_weight_updates"  # in both sections
SAMPLER = f"{ASYNC_RL}.sampler"
LOOKAHEAD, STALENESS = f"{SAMPLER}.max_lookahead_versions", f"{SAMPLER}.max_staleness_versions"
MAX_IN_FLIGHT, MAX_BUFFERED = (
    f"{ASYNC_RL}.max_inflight_prompts",
    f"{ASYNC_RL}.max_buffered_rollouts",
)
FRESHEST_FIRST = f"{SAMPLER}.sample_freshest_first"
WINDOWED, READY_FIRST = "windowed", "ready_first"


@dataclass(frozen=True)
class MaxStaleness:
    """How many steps generation may run ahead of training, and how it takes new weights."""

    steps: int = 0  # the greatest age of a token; 0 is synchronous
    in_flight: bool = False  # weights are updated while completions are under way
    recompute_kv_cache: bool = False  # after such an update

    @classmethod
    def of(cls, settings: Recipe) -> "MaxStaleness":
        """The staleness in force. A colocated engine never gets in-flight updates."""
        asked = asked_by_the_algorithm(settings)
        # A sampler's limit is an upper bound, and without the correction only age 0 is sound.
        if asked is None and settings["loss_fn"]["use_importance_sampling_correction"]:
            asked = asked_by_async_rl(settings)
        asked = asked or cls()
        has_own_ranks = not settings["policy"]["generation"]["colocated"]["enabled"]
        in_flight = asked.steps > 0 and has_own_ranks and asked.in_flight
        return cls(asked.steps, in_flight, in_flight and asked.recompute_kv_cache)


@dataclass(frozen=True)
class OutOfOrder:
    """The settings of a sampler whose steps train on whichever groups are ready."""

    max_age: int  # how many steps ahead groups begin, and with `drops_stale` how old they may get
    drops_stale: bool
    freshest_first: bool
    max_in_flight: int | None  # groups
    max_buffered: int | None  # groups that are under way or ready

    @classmethod
    def of(cls, settings: Recipe) -> "OutOfOrder | None":
        """None where steps train in order. They do unless weights are updated in flight."""
        name, staleness = lookup(settings, f"{SAMPLER}.name"), MaxStaleness.of(settings)
        if name not in (WINDOWED, READY_FIRST) or not staleness.in_flight:
            return None
        in_flight = lookup(settings, MAX_IN_FLIGHT)
        if name == READY_FIRST:
            return cls(staleness.steps, False, False, in_flight, None)
        freshest_first = lookup(settings, FRESHEST_FIRST, False)
        return cls(staleness.steps, True, freshest_first, in_flight, lookup(settings, MAX_BUFFERED))


def asked_by_the_algorithm(settings: Recipe) -> MaxStaleness | None:
    """The staleness that a section such as `grpo.async_grpo` asks for, or None if it is off.

    Only the running algorithm's can be on, as the settings hold no inactive key.
    """
    for cfg in (lookup(settings, each.async_key) for each in ALGORITHMS if each.generates):
        if cfg["enabled"]:
            return MaxStaleness(cfg[AGE], cfg[IN_FLIGHT], cfg[RECOMPUTE])
    return None


def asked_by_async_rl(settings: Recipe) -> MaxStaleness | None:
    """The staleness that `async_rl` asks for, or None if no key of that section is stated.

    NeMo RL's single controller, which this section configures, always updates in flight.
    """
    if all(value in (None, {}) for _, value in leaves(settings["async_rl"])):
        return None
    recompute = lookup(settings, f"{ASYNC_RL}.{RECOMPUTE}", False)
    return MaxStaleness(lookup(settings, sampler_age_key(settings), 1), True, recompute)


def sampler_age_key(settings: Recipe) -> str:
    """The key from which the recipe's sampler takes its limit on age."""
    return LOOKAHEAD if lookup(settings, f"{SAMPLER}.name", "in_order") == "in_order" else STALENESS

"""The rewards that a recipe can name: the built-in ones, and the user's own functions."""

from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Any

from nemo_rl_moe.config.datasets import Source, sources
from nemo_rl_moe.config.functions import CodeRef
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.usercode.loading import InvalidUserCode
from nemo_rl_moe.usercode.protocol import Interface

MATH = "math"
BUILT_IN = (MATH, "exact_match", "position_match", "last_number")
REWARD_MODEL = "reward_model"  # the reward that the model in `env.reward_model` gives
MULTI_REWARD = "math_multi_reward"  # stands for these functions of `rewards/tagged.py`, by name
_TAGGED = {"correctness": "correctness", "format": "well_formed", "integer": "integer"}
ENVIRONMENT = "environment"  # the name of the sum of an environment's rewards
EXTRAS = ("messages", "tokens", "truncated", "step")
_OWN_WORKERS, _OWN_TIMEOUT_SECONDS = 2, 10.0
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_FACTORY_HINT = "To have a factory or a class make the reward, state the reward's `kwargs`, or {}"


@dataclass(frozen=True)
class Reward(CodeRef):
    """One of a source's rewards: its function, its weight, and the limits on its calls."""

    name: str  # in the metrics
    weight: float = 1.0
    workers: int = _OWN_WORKERS
    timeout: float = _OWN_TIMEOUT_SECONDS
    max_concurrency: int | None = None
    style: str | None = None
    failure_score: float | None = None
    # If stated, `function` is a factory or a class, which is called with these to make the reward.
    kwargs: dict[str, Any] | None = field(default=None, hash=False)

    @property
    def is_verifier(self) -> bool:
        """Whether it is one of the built-in rewards that compare with the row's answer."""
        return self.function in BUILT_IN


def has_rewards(recipe: LoadedRecipe) -> bool:
    """Whether episodes get a reward. An algorithm that needs none has one only on request."""
    algorithm, keys = recipe.algorithm, ("rewards", "env_name", "environment", "agent")
    if not algorithm.generates or algorithm.needs_rewards:
        return algorithm.generates
    every = sources(recipe, "train") + sources(recipe, "validation")
    return bool(algorithm.stop_at) or any(each.config.get(key) for each in every for key in keys)


def rewards_of(source: Source) -> tuple[Reward, ...]:
    """Read a source's rewards. Its `rewards` key wins over `env_name`."""
    recipe, config, found = source.recipe, source.config, []
    verifier = recipe.settings["env"]["math"]
    listed = [
        (f"{source.key('rewards')}.{i}.function", entry)
        for i, entry in enumerate(config.get("rewards") or [])
    ]
    scores_itself = config.get("environment") or config.get("agent")
    if not has_rewards(recipe) or (scores_itself and not (listed or config.get("env_name"))):
        return ()
    if not listed and config.get("env_name") == MULTI_REWARD:
        key = source.key("env_name")
        return tuple(
            Reward(f"nemo_rl_moe.rewards.tagged:{function}", key, None, name, workers=1)
            for name, function in _TAGGED.items()
        )
    for key, entry in listed or [(source.key("env_name"), {})]:
        named = CodeRef.at(recipe, key, default="" if listed else MATH)
        if named.function == MATH:
            workers, timeout = verifier["num_workers"], verifier["timeout_seconds"]
        else:
            workers, timeout = _OWN_WORKERS, _OWN_TIMEOUT_SECONDS
        weight = entry.get("weight")
        found.append(
            Reward(
                **vars(named),
                name=entry.get("name") or named.attribute,
                weight=1.0 if weight is None else weight,
                workers=entry.get("num_workers") or workers,
                timeout=entry.get("timeout_seconds") or timeout,
                max_concurrency=entry.get("max_concurrency"),
                style=entry.get("style"),
                failure_score=entry.get("failure_score"),
                kwargs=entry.get("kwargs"),
            )
        )
    return tuple(found)


def uses_a_reward_model(recipe: LoadedRecipe) -> bool:
    every = sources(recipe, "train") + sources(recipe, "validation")
    return any(each.function == REWARD_MODEL for source in every for each in rewards_of(source))


@dataclass(frozen=True)
class Convention:
    """A reward function's calling convention."""

    style: str  # plain, trl or verl
    keywords: tuple[str, ...] | None  # the keywords to pass; None passes all of its style's
    unfilled: tuple[str, ...] = ()  # parameters named in EXTRAS that keep their own default
    takes_environments: bool = False  # it names TRL's `environments`, the episodes' instances

    @classmethod
    def of(cls, interface: Interface, style: str | None) -> "Convention":
        """Infer the convention from the signature. Raises InvalidUserCode if none can call it."""
        if interface.is_class:
            raise InvalidUserCode(f"it is a class. {_FACTORY_HINT}")
        signature = interface.signature
        parameters = signature.parameters.values()
        by_name = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        names = tuple(each.name for each in parameters if each.kind in by_name)
        takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
        if style is None and {"solution_str", "ground_truth"} <= set(names):
            style = "verl"
        elif (
            style is None
            and {"completions", "completion_ids", "environments"} & set(names)
            and takes_any
        ):
            style = "trl"

        if style == "trl":  # any other parameter may be a column
            _require(signature, (), names, "(prompts, completions, **columns), by name")
            return cls("trl", None if takes_any else names, (), "environments" in names)
        if style == "verl":
            given = tuple(name for name in _VERL_ARGUMENTS if takes_any or name in names)
            _require(signature, (), given, f"({', '.join(_VERL_ARGUMENTS)}), by name")
            return cls("verl", given)
        return cls._plain(signature, names)

    @classmethod
    def _plain(cls, signature: Signature, names: tuple[str, ...]) -> "Convention":
        three, first = (None,) * 3, list(signature.parameters.values())[:3]
        by_position = [each.name for each in first if each.kind is not Parameter.KEYWORD_ONLY]
        extras = tuple(name for name in names if name in EXTRAS and name not in by_position)
        # A default such as `step=5` shows that the parameter does not mean what ours does.
        unfilled = tuple(name for name in extras if signature.parameters[name].default is ...)
        extras = tuple(name for name in extras if name not in unfilled)
        wanted = (
            f"(prompt, completion, row), and then any of {', '.join(EXTRAS)}. "
            f"For one of TRL's or verl's, state the reward's `style`. {_FACTORY_HINT}"
        )
        _require(signature, three, extras, wanted)
        return cls("plain", extras, unfilled)


def _require(
    signature: Signature, args: tuple[None, ...], names: tuple[str, ...], wanted: str
) -> None:
    try:
        signature.bind(*args, **dict.fromkeys(names))
    except TypeError:
        raise InvalidUserCode(
            f"it takes ({', '.join(signature.parameters)}), and must take {wanted}"
        ) from None

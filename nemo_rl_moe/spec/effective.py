"""Each backend field's effective value: Megatron's default, the family's, then the recipe's.

A recipe is resolved here, once, on a copy of Megatron's defaults, so that no torch is needed. Each
rank writes the stated fields onto Megatron's real configuration, and holds that to the result.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from nemo_rl_moe.config.apply import (
    SWITCHED_OFF,
    apply_to_model,
    ddp_arguments,
    keys_by_field,
    optimizer_arguments,
)
from nemo_rl_moe.config.backend import MtpFields
from nemo_rl_moe.config.keys import keys_of, lookup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.merging import COMMAND_LINE
from nemo_rl_moe.config.schema.marks import Backend, Flag, Positive, Size
from nemo_rl_moe.config.schema.megatron import MegatronConfig
from nemo_rl_moe.config.validation import expectation
from nemo_rl_moe.errors import Finding, did_you_mean
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.spec import megatron_defaults as defaults
from nemo_rl_moe.spec.layout import ENDS, FIELDS, even_split

CFG = "policy.megatron_cfg"
PIPELINE_LAYOUT = f"{CFG}.pipeline_model_parallel_layout"
_THEIR_DEFAULT, _OUR_DEFAULT = "Megatron-Core's default", "off unless stated"
Origin = Literal["override", "recipe", "model", "megatron"]

# What `model_overrides` may set beside the backend keys: the fields that every module here obeys.
OVERRIDABLE: dict[str, Any] = {
    "num_layers": Size,
    "layernorm_epsilon": Positive,
    "softmax_scale": Positive | None,
    "hidden_dropout": Literal[0, 0.0],
    "attention_dropout": Literal[0, 0.0],
    "moe_router_topk": Size,
    "moe_router_pre_softmax": Flag,
    "moe_router_score_function": Literal["softmax", "sigmoid"],
    "moe_router_topk_scaling_factor": Positive | None,
    "recompute_method": Literal["uniform", "block"],
    "recompute_num_layers": Size,
}


@dataclass(frozen=True)
class Setting:
    """A backend field's value, where it came from, and the values that it overrode."""

    value: Any
    origin: Origin
    source: str
    key: str = ""  # the recipe key that set it
    overrode: tuple["Setting", ...] = ()  # nearest first


def effective_backend(
    recipe: LoadedRecipe, model: Model | None
) -> tuple[dict[str, Setting], list[Finding]]:
    """Every backend field's setting, and the findings on `model_overrides`.

    TransformerConfig's go by their names, and the optimizer's and DDP's after `optimizer.` and
    `ddp.`.
    """
    tables = {
        "": defaults.TRANSFORMER | defaults.EXTENSIONS,
        "optimizer.": defaults.OPTIMIZER,
        "ddp.": defaults.DDP,
    }
    settings = {
        prefix + name: Setting(
            value, "megatron", _OUR_DEFAULT if name in defaults.EXTENSIONS else _THEIR_DEFAULT
        )
        for prefix, table in tables.items()
        for name, value in table.items()
    }

    def put(name: str, value: Any, origin: Origin, source: str, key: str = "") -> None:
        earlier = (settings[name], *settings[name].overrode) if name in settings else ()
        settings[name] = Setting(value, origin, source, key, earlier)

    def put_stated(name: str, value: Any, key: str) -> None:
        *earlier, last = recipe.statements[key]
        for statement, stated in [*((each, each.value) for each in earlier), (last, value)]:
            origin: Origin = "override" if statement.source == COMMAND_LINE else "recipe"
            put(name, stated, origin, statement.source, last.key or key)

    family = model.fields if model else {}
    for name, value in family.items():
        put(name, value, "model", f"the {model and model.family} family")
    policy = recipe.values.get("policy") or {}
    written, model_cfg = keys_by_field(policy), SimpleNamespace(**tables[""] | dict(family))
    apply_to_model(model_cfg, policy)
    applied = {
        "": vars(model_cfg),
        "optimizer.": optimizer_arguments(policy),
        "ddp.": ddp_arguments(policy),
    }
    for prefix, values in applied.items():
        # The objects are what counts, so a step that wrote more than was stated shows in `explain`
        # and the snapshot.
        for field, value in values.items():
            name = prefix + field
            if name in SWITCHED_OFF:
                continue
            if key := written.get(name):
                put_stated(name, value, _behind(recipe, key))
            elif value != settings[name].value:
                put(name, value, "recipe", "an apply step, though no key states it")

    for name, value in _mtp_values(recipe).items():
        if lookup(recipe.values, key := f"{CFG}.mtp_{name}") is None:
            put(f"mtp.{name}", value, "megatron", _THEIR_DEFAULT)
        else:
            put_stated(f"mtp.{name}", value, _behind(recipe, key))

    findings = []
    for name, outcome in _model_overrides(recipe, written):
        if isinstance(outcome, Finding):
            findings.append(outcome)
        else:
            put_stated(name, outcome, _behind(recipe, f"{CFG}.model_overrides.{name}"))
    if lookup(recipe.values, PIPELINE_LAYOUT) and not any(settings[name].value for name in ENDS):
        ends = even_split(settings["num_layers"].value, settings[FIELDS["pp"]].value)
        for name, size in zip(ENDS, ends, strict=True):
            put(name, size, "recipe", "the most even split, in place of the pipeline layout")
    tp, has_experts = settings[FIELDS["tp"]], settings["num_moe_experts"].value
    if lookup(policy, "dtensor_cfg.enabled") is True and has_experts and tp.value > 1:
        # DTensor can do without, but Megatron's experts cannot.
        put("sequence_parallel", True, tp.origin, tp.source, tp.key)
    for name, derive in defaults.DERIVED.items():
        if (was := settings[name]).value is None:
            settings[name] = Setting(
                derive(values_of(settings)), was.origin, was.source, was.key, was.overrode
            )
    for name, umbrella in defaults.UMBRELLAS.items():
        if settings[name].value is None:
            settings[name] = settings[umbrella]
    return settings, findings


def _mtp_values(recipe: LoadedRecipe) -> dict[str, Any]:
    """The values of `MtpFields`, or none if the recipe has no multi-token-prediction loss."""
    names = (field.name for field in dataclasses.fields(MtpFields))
    values = {name: lookup(recipe.settings, f"{CFG}.mtp_{name}") for name in names}
    return values if values["num_layers"] and values["loss_scaling_factor"] else {}


def stated_fields(settings: dict[str, Setting]) -> list[str]:
    """The fields whose values come from the recipe, and so are no default of Megatron's or ours."""
    stated = [name for name, each in settings.items() if each.origin in ("recipe", "override")]
    return [*stated, *defaults.UMBRELLAS]


def values_of(settings: dict[str, Setting]) -> dict[str, Any]:
    return {name: setting.value for name, setting in settings.items()}


def _behind(recipe: LoadedRecipe, key: str) -> str:
    """The nearest stated key: `key` itself, or the interpolated section that supplied it."""
    return key if key in recipe.statements else _behind(recipe, key.rpartition(".")[0])


def _model_overrides(recipe: LoadedRecipe, written: dict[str, str]) -> Iterator[tuple[str, Any]]:
    own_keys = {
        name: key for name, key in keys_of(MegatronConfig).items() if isinstance(key.mark, Backend)
    }
    for name, value in (lookup(recipe.values, f"{CFG}.model_overrides") or {}).items():
        key = f"{CFG}.model_overrides.{name}"
        if name in keys_of(MegatronConfig) and (name in written or name not in own_keys):
            yield (
                name,
                recipe.finding(
                    "error", key, f"{key} doubles a key of its own. State {CFG}.{name} instead."
                ),
            )
        elif name not in OVERRIDABLE and name not in own_keys:
            hint = (
                did_you_mean(name, [*OVERRIDABLE, *own_keys])
                or f" It can set {', '.join(OVERRIDABLE)}."
            )
            yield (
                name,
                recipe.finding(
                    "unsupported", key, f"{key} is not a field that can be overridden.{hint}"
                ),
            )
        else:
            kind = OVERRIDABLE[name] if name in OVERRIDABLE else own_keys[name].annotation
            try:
                value = TypeAdapter(kind).validate_python(value, strict=True)
            except ValidationError as error:
                if value is not None:
                    wanted = expectation(error.errors()[0], own_keys.get(name))
                    message = f"{key} = {value} is refused: {wanted}."
                    yield name, recipe.finding("error", key, message)
                continue
            mark = own_keys[name].mark if name in own_keys else None
            if isinstance(mark, Backend) and value in mark.refuses:
                yield (
                    name,
                    recipe.finding(
                        "unsupported", key, f"{key} = {value} is unsupported. {mark.refuses[value]}"
                    ),
                )
            elif value is not None or not isinstance(mark, Backend) or mark.takes_none:
                yield name, value

"""The teachers of `on_policy_distillation`: their roles, and which one teaches each source."""

from typing import Any

from nemo_rl_moe.config.algorithms import FrozenModel, OPDAlgorithm, Resources, Role
from nemo_rl_moe.config.inactive import OPD
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.config.loading import LoadedRecipe

MODELS = f"{OPD}.teacher_model_by_agent_name"
PLACEMENT = f"{OPD}.non_colocated_teachers"
_CFG, _OVERRIDES = "policy.megatron_cfg", "megatron_cfg_overrides"
_OF_RESOURCES = ("num_nodes", "gpus_per_node")
# A teacher's settings that are not keys of `megatron_cfg`, each with its key of `policy`.
_OUTSIDE_MEGATRON = {
    "precision": "policy.precision",
    "micro_batch_size": "policy.train_micro_batch_size",
    "hf_config_overrides": "policy.hf_config_overrides",
    _OVERRIDES: _CFG,
}
_PRECISIONS = {"bf16": "bfloat16", "fp32": "float32"}
# These suit any model, so a teacher has the policy's values unless it states its own.
_SWITCHES = (
    "expert_tensor_parallel_size",
    "moe_grouped_gemm",
    "moe_token_dispatcher_type",
    "moe_router_dtype",
)
_DEFINE_THE_MODEL = ("policy.hf_config_overrides", f"{_CFG}.model_overrides")


def teacher_models(recipe: LoadedRecipe) -> dict[str, str]:
    """Each teacher's model, by the teacher's name."""
    return {name: model for name, model in lookup(recipe.settings, MODELS).items() if model}


def teacher_of(recipe: LoadedRecipe, source: str) -> str | None:
    """The name of the role that teaches the source with this label, if any does."""
    cfg, models = recipe.settings["on_policy_distillation"], teacher_models(recipe)
    fallback = None if cfg["strict_agent_name_match"] else cfg["default_teacher_alias"]
    name = source if source in models else fallback
    return _role_name(_loaded_as(recipe, name)) if name and name in models else None


def teacher_roles(recipe: LoadedRecipe) -> list[Role]:
    if not isinstance(recipe.algorithm, OPDAlgorithm):
        return []
    loaded = (name for name in teacher_models(recipe) if _loaded_as(recipe, name) == name)
    return [_role(recipe, name) for name in loaded if "." not in name]  # `check` refuses a dot


def _role_name(name: str) -> str:
    return f"{name} teacher"


def _loaded_as(recipe: LoadedRecipe, name: str) -> str:
    """The name under which a teacher's model is loaded: the first one with the same model."""
    models = teacher_models(recipe)
    if not recipe.settings["on_policy_distillation"]["deduplicate_shared_teacher_checkpoints"]:
        return name
    return next(other for other, model in models.items() if model == models[name])


def origins_of(recipe: LoadedRecipe, name: str) -> dict[str, str]:
    """The dotted key of each setting that a teacher has. Its own wins over the default."""
    sections = (f"{PLACEMENT}.default_teacher_cfg", f"{PLACEMENT}.teacher_overrides.{name}")
    return {
        setting: f"{section}.{setting}"
        for section in sections
        for setting, value in (lookup(recipe.settings, section) or {}).items()
        if value is not None
    }


def _role(recipe: LoadedRecipe, name: str) -> Role:
    origins = origins_of(recipe, name)
    stated = {setting: lookup(recipe.settings, key) for setting, key in origins.items()}
    is_the_policys_model = teacher_models(recipe)[name] == lookup(
        recipe.values, "policy.model_name"
    )
    inherited = [f"{_CFG}.{switch}" for switch in _SWITCHES]
    inherited += _DEFINE_THE_MODEL if is_the_policys_model else ()
    unstated = f"{PLACEMENT}.teacher_overrides.{name}"  # where messages tell the user to add keys
    keys = [
        *((key, key) for key in inherited),
        ("policy.model_name", f"{MODELS}.{name}"),
        *(
            (f"{_CFG}.{setting}", key)
            for setting, key in origins.items()
            if setting not in (*_OUTSIDE_MEGATRON, *_OF_RESOURCES)
        ),
        *(
            (key, origins.get(each, f"{unstated}.{each}"))
            for each, key in _OUTSIDE_MEGATRON.items()
        ),
    ]
    algorithm = recipe.algorithm.for_role(FrozenModel)
    return Role(_role_name(name), algorithm, keys, _resources(recipe, origins), _implied(stated))


def _implied(stated: dict[str, Any]) -> dict[str, Any]:
    """NeMo RL's short names for a precision, and sequence parallelism, which experts need at TP."""
    implied: dict[str, Any] = {}
    if precision := _PRECISIONS.get(str(stated.get("precision"))):
        implied["policy.precision"] = precision
    overrides = stated.get(_OVERRIDES)
    cfg = stated | (overrides if isinstance(overrides, dict) else {})
    if cfg.get("tensor_model_parallel_size", 1) != 1 and "sequence_parallel" not in cfg:
        implied[f"{_CFG}.sequence_parallel"] = True
    return implied


def _resources(recipe: LoadedRecipe, origins: dict[str, str]) -> Resources | None:
    """The GPUs that a teacher asks for. `check` refuses a size that is no whole number."""
    if not lookup(recipe.settings, f"{PLACEMENT}.enabled"):
        return None
    keys = [origins.get(setting, "") for setting in _OF_RESOURCES]
    sizes = [size if is_a_size(size := lookup(recipe.settings, key)) else None for key in keys]
    stated = keys[1] or keys[0]
    return Resources(stated.rpartition(".")[0] or f"{PLACEMENT}.default_teacher_cfg", *sizes)


def is_a_size(value: Any) -> bool:
    return type(value) is int and value > 0

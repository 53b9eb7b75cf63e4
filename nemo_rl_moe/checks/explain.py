"""A recipe's effective values with their origins, and the differences between two recipes."""

from typing import Any

from nemo_rl_moe.config.keys import all_keys, leaves, lookup
from nemo_rl_moe.config.schema.marks import Backend, Honoured
from nemo_rl_moe.spec.effective import Setting
from nemo_rl_moe.spec.resolved import ResolvedConfig


def _safe(resolved: ResolvedConfig, key: str, value: Any) -> Any:
    """The value to print. One that came from the environment is shown as its reference."""
    if whole := next(
        (secret for secret in resolved.recipe.secrets if key.startswith(f"{secret}.")), None
    ):
        return lookup(resolved.recipe.shown, whole)
    private = any(
        secret == key or secret.startswith(f"{key}.") for secret in resolved.recipe.secrets
    )
    return lookup(resolved.recipe.shown, key) if private else value


def explain(resolved: ResolvedConfig) -> dict[str, Any]:
    """The stated recipe and the policy's backend values, and under `roles` each other model's."""
    document = {"recipe": resolved.recipe.shown, "backend": _backend(resolved)}
    roles = {name: _backend(role) for name, role in resolved.roles.items()}
    return document | ({"roles": roles} if roles else {})


def _backend(resolved: ResolvedConfig) -> dict[str, Any]:
    def own(key: str) -> str:
        return resolved.as_role.own_key(key) if resolved.is_a_role else key

    def entry(setting: Setting) -> dict[str, Any]:
        return {"value": setting.value, "origin": setting.origin, "source": setting.source}

    return {
        name: {
            **entry(setting),
            "value": _safe(resolved, own(setting.key), setting.value),
            "key": own(setting.key) or None,
            "overrode": [entry(earlier) for earlier in setting.overrode],
        }
        for name, setting in resolved.backend.items()
    }


def effective_values(resolved: ResolvedConfig) -> dict[str, Any]:
    """Backend fields, and every other key that the trainer acts on, with defaults filled in."""
    values = {name: entry["value"] for name, entry in _backend(resolved).items()}
    for path, key in all_keys():
        acted_on = isinstance(key.mark, Honoured) and not isinstance(key.mark, Backend)
        if acted_on and not path.startswith(("data.train.", "data.validation.", "data.default.")):
            values |= {
                name: _safe(resolved, resolved.recipe.stated_key(name), value)
                for name, value in leaves(resolved.get(path), path)
                if value != {}
            }
    return values


def differences(a: ResolvedConfig, b: ResolvedConfig) -> dict[str, tuple[Any, Any]]:
    left, right = effective_values(a), effective_values(b)
    pairs = {name: (left.get(name), right.get(name)) for name in left | right}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

"""Find credentials that are typed into a recipe.

What is shown and saved has a reference to an environment variable in their place.
"""

import re
from typing import Any

_CREDENTIAL = (
    r"token|secret|pass(word|wd|phrase)|credentials?|authorization"
    r"|(api|access|secret|private)_?key(_id)?"
)
_IN_ANY_SECTION = re.compile(rf"({_CREDENTIAL})$")
_IN_ENV_VARS = re.compile(rf"({_CREDENTIAL})(_|$)|(^|_)(key|pass|pwd|auth|pat|dsn)(_\d+)?$")
_OF_A_VOCABULARY = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|stop|image|video|audio|per)_token$"
)
# A URL with a password or a token in it, and the tokens of well-known services.
_VALUE = re.compile(
    r"^\w[\w+.-]*://[^\s/@]+@|^(hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|sk-[\w-]{20,})$"
)
_ONE_REFERENCE = re.compile(r"\$\{[^{},]*\}")


def is_credential(key: str, value: Any) -> bool:
    """Whether `value`, as it is written under the dotted `key`, must not be shown."""
    if not isinstance(value, str | int) or isinstance(value, bool) or value in ("", "???"):
        return False
    *sections, name = key.lower().replace("-", "_").split(".")
    in_env_vars = sections[-1:] == ["env_vars"]
    if isinstance(value, int):
        return in_env_vars and value > 999 and bool(_IN_ENV_VARS.search(name))
    pattern = _IN_ENV_VARS if in_env_vars else _IN_ANY_SECTION
    by_name = pattern.search(name) and not _OF_A_VOCABULARY.search(name)
    return bool(by_name or _VALUE.search(value)) and not _ONE_REFERENCE.fullmatch(value)


def reference_for(key: str) -> str:
    """The reference that replaces a credential. The recipe runs once its variable is exported."""
    *sections, name = key.split(".")
    variable = re.sub(r"\W", "_", name if sections[-1:] == ["env_vars"] else name.upper())
    return f"${{oc.env:{variable}}}"


def masked(values: dict[str, Any]) -> dict[str, Any]:
    """Mask the credentials among values by dotted key. An earlier release saved them as typed."""
    return {
        key: reference_for(key) if is_credential(key, value) else value
        for key, value in values.items()
    }

"""Find a model's `config.json`: built in, in a folder, or on the hub."""

import json
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_moe.config.text import decode
from nemo_rl_moe.errors import InputError, did_you_mean
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.model import TINY, HfConfig, Model, UnsupportedModel

RANDOM = "random:"
HUB_DEADLINE_SECONDS = 4.0
_SHAPES = Path(__file__).parent / "shapes"


class HubUnavailable(InputError):
    """The name may be right, and the hub did not serve it."""


@dataclass(frozen=True)
class ModelSource:
    model: Model
    config: Mapping[str, Any]  # config.json, with the overrides
    unread_overrides: tuple[str, ...]


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not os.path.exists(name)


def find_model(name: str, overrides: Mapping[str, Any] | None = None) -> ModelSource:
    """Raises InputError with a clause, such as `its config.json lacks hidden_size`, for the caller to place."""
    return describe(_read_config(name), overrides)


def describe(config: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> ModelSource:
    config = {**config, **(overrides or {})}
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in families():
        architecture = ", ".join(map(str, config.get("architectures") or [])) or "unnamed"
        raise UnsupportedModel(
            f"its model_type is {kind} (architecture {architecture}), and only {', '.join(families())} are built"
        )
    hf = HfConfig(config)
    model = families()[kind].describe(hf)
    return ModelSource(model, config, tuple(key for key in overrides or {} if key not in hf.read))


def _read_config(name: str) -> dict[str, Any]:
    if name.startswith(RANDOM):
        kind = name.removeprefix(RANDOM)
        if kind not in families():
            raise InputError(f"the families are {', '.join(families())}.{did_you_mean(kind, families())}".rstrip("."))
        return {"model_type": kind, **TINY, **families()[kind].tiny}
    folder, shipped = Path(os.path.expanduser(name)), _SHAPES / f"{name.replace('/', '--')}.json"
    if os.path.isdir(folder):
        path = folder / "config.json"
    elif not is_hub_name(name):
        raise InputError("it is neither a folder nor a hub name such as Qwen/Qwen3-30B-A3B")
    else:
        path = shipped if os.path.isfile(shipped) else _hub_config(name)
    try:
        config = json.loads(decode(path.read_bytes()))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a JSON object")
    return config


def _hub_config(name: str) -> Path:
    import huggingface_hub

    outcome: list[Any] = []

    def fetch() -> None:
        try:
            cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
            outcome.append(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, "config.json"))
        except Exception as error:  # the client raises many kinds, and each means the same here
            outcome.append(error)

    # The client retries for minutes on a closed network, and cannot be told not to.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(HUB_DEADLINE_SECONDS)
    if outcome and isinstance(outcome[0], str):
        return Path(outcome[0])
    reason = hub_failure(outcome[0]) if outcome else f"the hub did not answer in {HUB_DEADLINE_SECONDS:g} s"
    raise HubUnavailable(f"it is not a folder, and {reason}")


def fetch_folder(name: str, weights: bool) -> Path:
    """A model's folder, downloaded where `name` is a hub name. Raises InputError with a clause."""
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder).absolute()
    if not is_hub_name(name):
        raise InputError("it is not a folder")
    import huggingface_hub

    patterns = ["*.json", "*.txt", "*.jinja", "tokenizer.model", *["model*.safetensors"] * weights]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the client raises many kinds
        raise HubUnavailable(f"it is not a folder, and {hub_failure(error)}") from None


def hub_failure(error: BaseException) -> str:
    """Why the hub's client failed, as a clause."""
    status = getattr(getattr(error, "response", None) or getattr(error.__cause__, "response", None), "status_code", 0)
    if status in (401, 403, 404):
        return f"the hub answered {status}: the name is wrong, or it needs HF_TOKEN"
    return f"the hub is out of reach ({type(error).__name__})"

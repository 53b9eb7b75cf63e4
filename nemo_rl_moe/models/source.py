"""Find a model's files: built in, in a folder, or on the hub."""

import contextlib
import json
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_rl_moe.config.limits import TOO_DEEP, is_too_deep
from nemo_rl_moe.config.text import decode
from nemo_rl_moe.errors import InputError, UnsupportedModel, did_you_mean
from nemo_rl_moe.models.derived import (
    ADAPTER_CONFIG,
    MANIFEST,
    adapter_base,
    checkpoint_in,
    is_adapter,
)
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.model import TINY, Family, HfConfig, Model, max_positions
from nemo_rl_moe.models.mtp import MTP_COUNTS
from nemo_rl_moe.models.rope import ROPE_KEYS, unread_rope_overrides
from nemo_rl_moe.redaction import scrub

logger = logging.getLogger(__name__)

RANDOM = "random:"
HUB_DEADLINE_SECONDS = 4.0
MAX_JSON_BYTES = 128 << 20  # ten times the index of a model with 400 experts per layer
_SHAPES = Path(__file__).parent / "shapes"
_CLASSIFIER = "ForSequenceClassification"  # how a classifier's architecture ends
_BASE_HAS_THE_SAME_SHAPE = ("Qwen/Qwen3.5-", "nvidia/NVIDIA-Nemotron-")

Commits = dict[str, str]  # maps a repository's redacted hub name to its commit
_commits: ContextVar[Commits] = ContextVar("commits")


class HubUnavailable(InputError):
    """The hub did not serve a model, although its name may be right."""


@dataclass(frozen=True)
class ModelSource:
    """A model's description, together with the config that it was read from."""

    model: Model
    # config.json with the overrides applied, in a form from which every library builds `model`.
    config: Mapping[str, Any]
    unread_overrides: tuple[str, ...]
    is_classifier: bool  # whether its own files have a scalar head

    def with_scalar_head(self) -> "ModelSource":
        """Put a scalar head in the place of any vocabulary head. `config` then says so too."""
        config = {**self.config, "architectures": [f"Generic{_CLASSIFIER}"]}
        return replace(self, model=replace(self.model, scalar_head=True), config=config)


def names_a_classifier(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` is that of a Transformers sequence classifier."""
    named = config.get("architectures")
    return isinstance(named, list) and any(str(each).endswith(_CLASSIFIER) for each in named)


def mtp_layers(config: Mapping[str, Any]) -> int:
    """The number of multi-token-prediction layers that a `config.json` states."""
    return next((config[key] for key in MTP_COUNTS if type(config.get(key)) is int), 0)


def may_have_untrained_parts(config: Mapping[str, Any]) -> bool:
    """Whether an export looks in the base for more than the text model of this described config."""
    has_more = families()[config["model_type"]].has_untrained_parts or mtp_layers(config) > 0
    return has_more and not names_a_classifier(config)


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not os.path.exists(name)


def find_model(name: str, overrides: Mapping[str, Any] | None = None) -> ModelSource:
    """Describe a model by its name or folder.

    An InputError's text is a fragment, such as `its config.json lacks hidden_size`, which the
    caller prefixes with the model's name.
    """
    return describe(_read_config(name), overrides)


def describe(file: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> ModelSource:
    """Describe a model from the contents of its `config.json` and the recipe's overrides."""
    overrides = overrides or {}
    kind = overrides.get("model_type", file.get("model_type"))
    if isinstance(kind, str) and kind not in families():
        kind = next((name for name, f in families().items() if f.exported_type == kind), kind)
    if not isinstance(kind, str) or kind not in families():
        named = file.get("architectures")
        architecture = (
            ", ".join(map(str, named)) if named and isinstance(named, list) else "unnamed"
        )
        raise UnsupportedModel(
            f"its model_type is {kind} (architecture {architecture}), "
            f"and only {', '.join(families())} are built"
        )
    family, is_classifier = families()[kind], names_a_classifier({**file, **overrides})
    file = family.respell(file)
    overrides, nested = _flattened(overrides, family)
    config = {**family.defaults, **_respelled(file, family), **_respelled(overrides, family)}
    config["model_type"] = kind
    rope = family.read_rope(file, overrides, family.defaults, max_positions(HfConfig(config)))
    hf = HfConfig({name: value for name, value in config.items() if name not in ROPE_KEYS} | rope)
    model = family.describe(hf)
    read = {*hf.read, *family.aliases, *ROPE_KEYS, "eos_token_id"}
    unread = [name for name in overrides if name not in read] + unread_rope_overrides(
        overrides, model.rope, model.ropes
    )
    # Exports, checkpoints and vLLM read this config again. An override that had no effect here must
    # not take effect there, as one that `respell` translates would.
    translated = set(unread) - family.respell(overrides).keys()
    # Replace each null by the default that we used, since another library's default may differ.
    explicit = {
        name: hf.read.get(name) if value is None else value
        for name, value in hf.values.items()
        if name not in translated
    }
    as_written = (
        f"{family.text_section}.{name}" if name.partition(".")[0] in nested else name
        for name in unread
    )
    source = ModelSource(model, explicit, tuple(as_written), is_classifier)
    return source.with_scalar_head() if is_classifier else source


def _flattened(overrides: Mapping[str, Any], family: Family) -> tuple[dict[str, Any], set[str]]:
    """Move the overrides' text section to the top level, and also return the moved keys.

    The section changes only the keys that it names. As in a file, it wins over the top level.
    """
    flat = dict(overrides)
    section = flat.pop(family.text_section, None) if family.text_section else None
    if section is None:
        return flat, set()
    if not isinstance(section, dict) or family.text_section in section:
        raise InputError(f"its {family.text_section} must be a mapping of the text model's keys")
    return flat | section, set(section)


def _respelled(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Replace aliases by their canonical keys. If both are set, the alias wins, as in HF."""
    own = {name: value for name, value in config.items() if name not in family.aliases}
    return own | {
        name: config[alias]
        for alias, name in family.aliases.items()
        if config.get(alias) is not None
    }


def generation_config(folder: Path | None) -> dict[str, Any]:
    """Read a model's `generation_config.json`, or return {} if it has none."""
    if folder is None or not (folder / "generation_config.json").is_file():
        return {}
    try:
        return read_json_object(folder / "generation_config.json")
    except InputError as error:
        raise InputError(f"{error}. Fetch the model again.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files. The caller completes any InputError's text."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is past the limit of {MAX_JSON_BYTES >> 20} MiB")
        found = json.loads(decode(path.read_bytes()))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error})") from None
    except RecursionError:
        raise InputError(f"{path} {TOO_DEEP}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} is not a JSON object")
    if is_too_deep(found):
        raise InputError(f"{path} {TOO_DEEP}")
    return found


def _read_config(name: str, may_be_an_adapter: bool = True) -> dict[str, Any]:
    if name.startswith(RANDOM):
        kind = name.removeprefix(RANDOM)
        if kind not in families():
            message = f"the families are {', '.join(families())}.{did_you_mean(kind, families())}"
            raise InputError(message.rstrip("."))
        return {"model_type": kind, **TINY, **families()[kind].tiny}
    if os.path.isdir(folder := Path(os.path.expanduser(name))):
        path = folder / "config.json"
        if checkpoint := checkpoint_in(folder):
            match read_json_object(checkpoint / MANIFEST):
                case {"checkpoint": {"model_config": dict(config)}}:
                    return config
            raise InputError(f"{checkpoint / MANIFEST} is not a checkpoint's manifest")
        if may_be_an_adapter and is_adapter(folder):
            base = adapter_base(read_json_object(folder / ADAPTER_CONFIG))
            try:
                return _read_config(base, may_be_an_adapter=False)
            except InputError as error:
                raise type(error)(f"it is an adapter of {base}, and {error}") from None
    elif not is_hub_name(name):
        raise InputError("it is neither a folder nor a hub name such as Qwen/Qwen3-30B-A3B")
    else:
        path = _shape_file(name) if has_built_in_shape(name) else hub_file(name, "config.json")
    return read_json_object(path)


def has_built_in_shape(name: str) -> bool:
    return os.path.isfile(_shape_file(name))


def _shape_file(name: str) -> Path:
    if name.startswith(_BASE_HAS_THE_SAME_SHAPE):
        name = name.replace("-Base", "", 1)
    return _SHAPES / f"{name.replace('/', '--')}.json"


def hub_file(name: str, file: str) -> Path:
    """Fetch a small file of a hub model, from the cache or within a deadline.

    Raises HubUnavailable, whose text the caller prefixes with the model's name.
    """
    import huggingface_hub

    outcome: list[Any] = []

    def fetch() -> None:
        try:
            cached = huggingface_hub.try_to_load_from_cache(name, file)
            outcome.append(
                cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, file)
            )
        except Exception as error:  # the client raises many kinds, and each means the same here
            outcome.append(error)

    # The client retries for minutes on a closed network, and cannot be told not to.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(HUB_DEADLINE_SECONDS)
    if outcome and isinstance(outcome[0], str):
        return Path(outcome[0])
    reason = (
        hub_failure(outcome[0])
        if outcome
        else f"the hub did not answer in {HUB_DEADLINE_SECONDS:g} s"
    )
    raise HubUnavailable(f"it is not a folder, and {reason}")


@contextlib.contextmanager
def at_commits(known: Commits) -> Iterator[Commits]:
    """Pin each hub repository that `fetch_folder` fetches during the block to one commit.

    The commit is the one in `known`, or else the newest at the first fetch. Yields the mapping of
    commits, which grows as repositories are fetched.
    """
    token = _commits.set(dict(known))
    try:
        yield _commits.get()
    finally:
        _commits.reset(token)


def snapshot_commit(folder: Path) -> str | None:
    """Return the commit of `folder` if it is a snapshot in the hub's cache, else None."""
    is_snapshot = folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name)
    return folder.name if is_snapshot else None


def fetch_folder(name: str, weights: bool) -> Path:
    """Return a model's folder, downloading it first if `name` is a hub name.

    Raises InputError, whose text the caller prefixes with the model's name.
    """
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder).absolute()
    if not is_hub_name(name):
        raise InputError("it is not a folder")
    commits, shown = _commits.get({}), scrub(name)
    try:
        snapshot = _download(name, commits.get(shown), weights)
    except Exception as error:  # the client raises many kinds
        raise HubUnavailable(f"it is not a folder, and {hub_failure(error)}") from None
    if commit := snapshot_commit(snapshot):
        commits[shown] = commit
    return snapshot


def _download(name: str, commit: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.jinja", "*.model"]
    if weights:
        patterns.append("model*.safetensors")
    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))
    except Exception as error:
        if not (commit and (_status_of(error) == 404 or _is_offline(error))):
            raise
    # The newest commit may hold the same weights, which a checkpoint's checksums then prove.
    newest = Path(snapshot_download(name, allow_patterns=patterns))
    logger.warning(f"commit {commit} of {name} is not available, so {newest.name} is used.")
    return newest


def _status_of(error: BaseException) -> int:
    """The HTTP status behind an error of the hub's client, or 0 if the hub did not answer."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", 0)


def _is_offline(error: BaseException | None) -> bool:
    """Whether the hub's client failed because it was told not to use the network."""
    while error and type(error).__name__ != "OfflineModeIsEnabled":
        error = error.__cause__ or error.__context__
    return error is not None


def hub_failure(error: BaseException) -> str:
    """Explain why the hub's client failed, as a fragment of an error message."""
    if _is_offline(error):
        return (
            "the cache in HF_HOME lacks it while HF_HUB_OFFLINE is set. Run `nemo-rl-moe fetch` "
            "on the recipe first"
        )
    if (status := _status_of(error)) in (401, 403, 404):
        return f"the hub answered {status}: the name is wrong, or it needs HF_TOKEN"
    return f"the hub is out of reach ({type(error).__name__})"

"""What a job runs and needs, whichever scheduler it is written for."""

import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_rl_moe.config.catalog import SHIPPED
from nemo_rl_moe.config.keys import leaves
from nemo_rl_moe.config.merging import parse_override
from nemo_rl_moe.config.secrets import masked
from nemo_rl_moe.errors import InputError, RecipeError
from nemo_rl_moe.jobs import images
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.hardware import GPUS, Device
from nemo_rl_moe.planner.memory import whole_gpu
from nemo_rl_moe.planner.search import Search
from nemo_rl_moe.redaction import scrub
from nemo_rl_moe.spec.resolved import ResolvedConfig

SAVE_SECONDS = 900  # before the time limit, for the step under way and its checkpoint
PLACEMENT_SECONDS = 1800  # as every node first pulls the image
SAVES_KEY = "checkpointing.enabled"
SAVE_BY_KEY = "checkpointing.checkpoint_must_save_by"
REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
_INSTALLATION = Path("/opt/nemo-rl-moe")
_OF_THE_SYSTEM = re.compile(r"/(s?bin|dev|etc|lib(64)?|proc|sys|usr(/(bin|lib|local))?)")
_RANKS_OF_A_REHEARSAL = 16  # a policy's eight, and as many for a non-colocated engine
_BYTES_PER_RANK_OF_AN_UNKNOWN_MODEL = 96 << 30
_LONGEST_NAME = 47  # KubeRay's limit
_OUTPUT_KEYS = ("logger.log_dir", "checkpointing.checkpoint_dir")


@dataclass(frozen=True)
class ClusterJob:
    """One command on a recipe, with the image, nodes and time limit that it needs."""

    resolved: ResolvedConfig
    action: str  # train, rehearse or fetch
    image: str
    overrides: tuple[str, ...]  # the user's, with a variable in the place of each secret
    seconds: int | None  # the time limit
    gpu: Device

    @classmethod
    def of(
        cls,
        resolved: ResolvedConfig,
        action: str,
        image: str,
        time_limit: str | None,
        gpu: Device = GPUS["h100"],
    ) -> "ClusterJob":
        for key in ("cluster.address", "cluster.in_process"):
            if resolved.get(key):
                message = "cannot be used in a job, which starts its own Ray cluster. Remove it."
                raise RecipeError([resolved.at(key, message)])
        if action == "rehearse" and resolved.get("cluster.device") == "cpu":
            message = "leaves --run rehearse no GPUs. Run `nemo-rl-moe rehearse` here instead."
            raise RecipeError([resolved.at("cluster.device", message)])
        images.require_usable(image)
        if re.search(
            r"[\0\ud800-\udfff]", "".join([resolved.recipe.name, *resolved.recipe.overrides])
        ):
            raise InputError("An argument has a NUL or is not UTF-8, which a job cannot hold.")
        overrides = _without_secrets(resolved.recipe.overrides)
        seconds = _seconds(time_limit) if time_limit else None
        return cls(resolved, action, image, overrides, seconds, gpu)

    @property
    def name(self) -> str:
        """A DNS label: the recipe's name, and a hash that tells the jobs of a sweep apart."""
        stem = scrub(Path(self.resolved.recipe.name).name).removesuffix(".yaml")
        words = re.findall("[a-z0-9]+", stem.lower())
        if self.action != "train" or not "".join(words)[:1].isalpha():
            words.insert(0, self.action)
        tag = hashlib.sha256(json.dumps(self.command).encode()).hexdigest()[:6]
        return f"{'-'.join(words)[: _LONGEST_NAME - 7].rstrip('-')}-{tag}"

    @property
    def nodes(self) -> int:
        nodes = self.resolved.get("cluster.num_nodes")
        if self.action == "rehearse":
            return min(nodes, max(math.ceil(_RANKS_OF_A_REHEARSAL / self.ranks_per_node), 2))
        return 0 if self.action == "fetch" else nodes

    @property
    def ranks_per_node(self) -> int:
        return self.resolved.get("cluster.gpus_per_node")

    @property
    def gpus_per_node(self) -> int:
        return self.ranks_per_node if self.resolved.get("cluster.device") == "cuda" else 0

    @property
    def bytes_per_node(self) -> int:
        """A node's RAM: `plan`'s estimate, and a quarter more for Ray and the libraries."""
        if self.resolved.source is None:
            return _BYTES_PER_RANK_OF_AN_UNKNOWN_MODEL * self.ranks_per_node
        case = Case.of(self.resolved)
        search = Search(self.resolved, case, self.gpu, None)
        stages = (whole_gpu(case, stage, search.engine) for stage in range(len(case.stages)))
        return max(map(search.host_bytes, stages)) * 5 // 4

    @property
    def fits(self) -> bool:
        """Whether the job fits. It does unless `plan` estimates that it overflows the GPUs."""
        if self.resolved.source is None or self.action != "train" or not self.gpus_per_node:
            return True
        case = Case.of(self.resolved)
        search = Search(self.resolved, case, self.gpu, None)
        stages = (whole_gpu(case, stage, search.engine) for stage in range(len(case.stages)))
        return search.engine_fits and all(map(search.holds, stages))

    @property
    def saves(self) -> bool:
        """Whether the job saves checkpoints. Only the user's file or override turns that off."""
        statement = self.resolved.recipe.statement(SAVES_KEY)
        is_the_users = statement and not (statement.file and statement.file.is_relative_to(SHIPPED))
        return self.resolved.get(SAVES_KEY) or not is_the_users

    @property
    def resumes(self) -> bool:
        return self.action == "train" and self.saves

    @property
    def added_overrides(self) -> list[str]:
        added = []
        if self.saves and not self.resolved.get(SAVES_KEY):
            added.append(f"{SAVES_KEY}=true")
        if self.nodes and not self.resolved.stated("cluster.placement_timeout_seconds"):
            added.append(f"cluster.placement_timeout_seconds={PLACEMENT_SECONDS}")
        return added

    @property
    def command(self) -> list[str]:
        recipe, action = self.resolved.recipe, self.action
        flags = ["--device", "cuda"] if action == "rehearse" else []
        arguments = [recipe.name, *self.overrides, *self.added_overrides]
        if any(argument.startswith("-") for argument in arguments):
            flags.append("--")
        return ["nemo-rl-moe", action, *flags, *arguments]

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that the job must be given, each with a key that takes it."""
        recipe = self.resolved.recipe
        keys: dict[str, str] = {}
        for key in recipe.secrets:
            if statement := recipe.statement(key):
                # One that is unset here has a default, or `check` would have refused the recipe.
                names = os.environ.keys() & _VARIABLE.findall(str(statement.value))
                keys |= dict.fromkeys(names, key)
        for ours, typed in zip(self.overrides, recipe.overrides, strict=True):
            for key, value in leaves(dict([parse_override(ours)])) if ours != typed else ():
                keys |= dict.fromkeys(REFERENCE.findall(str(value)), key)
        return dict(sorted(keys.items()))

    @property
    def checkpoint_key(self) -> str:
        """The key that decides where the checkpoints go."""
        return list(self.outputs)[-1]

    def checkpoints_in(self, named: str) -> str:
        """The checkpoint folder, where `named` is the value of `checkpoint_key`."""
        is_the_log_folder = self.checkpoint_key == "logger.log_dir"
        return os.path.join(named, "checkpoints") if is_the_log_folder else named

    @property
    def outputs(self) -> dict[str, str]:
        """The folders that the run writes, by key."""
        return {key: self.resolved.get(key) for key in _OUTPUT_KEYS if self.resolved.get(key)}


def hides_the_image(folder: Path) -> bool:
    """Whether a mount there would cover the installation, or the system that it runs on."""
    is_ours = _INSTALLATION.is_relative_to(folder) or folder.is_relative_to(_INSTALLATION)
    return is_ours or bool(_OF_THE_SYSTEM.fullmatch(str(folder)))


def with_references(text: str, place: str) -> str:
    """Put `${oc.env:NAME}` wherever `text` holds the secret that is that variable's value."""

    def expanded(text: str) -> str:
        return REFERENCE.sub(lambda found: os.environ.get(found[1], found[0]), text)

    if expanded(scrubbed := scrub(text)) != expanded(text):
        raise InputError(
            f"{place} holds a secret, which a job must not. Export the value as an environment "
            "variable, and write ${oc.env:NAME} in its place."
        )
    return scrubbed


def _without_secrets(overrides: Sequence[str]) -> tuple[str, ...]:
    """Replace each secret in the overrides with a variable. The others stay as typed."""
    typed = {str(at): dict([parse_override(each)]) for at, each in enumerate(overrides)}
    hidden, safe = masked(typed), []
    for at, override in zip(typed, overrides, strict=True):
        spelled, _, text = override.partition("=")
        ((key, value),) = hidden[at].items()
        if repr(hidden[at]) != repr(typed[at]):  # by their texts, as NaN differs from itself
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        safe.append(f"{spelled}={with_references(text, f'The override of {key}')}")
    return tuple(safe)


def _seconds(time_limit: str) -> int:
    found = re.fullmatch(r"(?:([0-9]{1,3})-)?([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])", time_limit)
    if not found:
        raise InputError(f"--time {time_limit} is not [DAYS-]HOURS:MM:SS. Write it like 4:00:00.")
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if total < 2 * SAVE_SECONDS:
        raise InputError(
            f"--time {time_limit} is too short: a job keeps its last {SAVE_SECONDS // 60} minutes "
            f"for a checkpoint. Give it at least {2 * SAVE_SECONDS // 60}."
        )
    return total


def days_hours_minutes_seconds(seconds: int) -> tuple[int, int, int, int]:
    return seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60, seconds % 60

"""The interface of a generation engine, as far as it is needed without torch.

An engine is a folder of `engines/` with four modules. They are loaded by name, so no other package
imports an engine: `spec.py` defines `SPEC`, an `EngineSpec` class; `rules.py` defines `RULES`, an
`EngineRules`; `memory.py` defines `ESTIMATE`, a `planner.engine.EngineEstimate` class; and
`backend.py` defines `BACKEND`, an `engines.backend.Backend` class. Only the last may import torch.
"""

import functools
import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.keys import keys_of
from nemo_rl_moe.config.schema.policy import SPARSE_TRANSPORTS
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.config.schema.vllm import Fp8Config
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.models.fp8 import Fp8
from nemo_rl_moe.models.modules import adapted_linears, projection_name
from nemo_rl_moe.models.weights import Linear
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.layout import ENDS, FIELDS

if TYPE_CHECKING:
    from nemo_rl_moe.spec.resolved import ResolvedConfig

# The fields that `mcore_generation_config` may set differently from the policy.
ENGINE_FIELDS = (*(FIELDS[kind] for kind in ("tp", "pp", "ep", "etp")), *ENDS, "sequence_parallel")

Rules = Sequence[
    Callable[["ResolvedConfig", Any], Iterator[Finding]]
]  # each gets the engine's spec too


class EngineRules(NamedTuple):
    """An engine's rules for `check`."""

    for_any_model: Rules = ()
    with_the_shape: Rules = ()
    of_the_policy_layout: Rules = ()  # those above that another layout may satisfy
    of_this_machine: Rules = ()  # those above that say nothing about a job's image


class TinyEngine(NamedTuple):
    """An engine that is cut down for a rehearsal."""

    name: str
    ranks: int
    values: dict[str, Any]  # of the recipe keys that select it


@dataclass(frozen=True)
class EngineSpec(ABC):
    """What a recipe asks of its engine."""

    name: ClassVar[str]  # as it is written in the middle of a sentence
    section: ClassVar[str]  # of the recipe, which holds its `precision`
    fp8_keys: ClassVar[Sequence[str]] = tuple(keys_of(Fp8Config))  # in that section
    # Whether it runs the Megatron model. Any other engine builds its own from a config.json.
    uses_megatron_model: ClassVar[bool] = False
    parallel_keys: ClassVar[Sequence[str]] = ()  # the recipe's keys for its own parallel sizes
    variables: ClassVar[Sequence[str]] = ()  # of the driver's environment, which its ranks need
    mismatch_advice: ClassVar[str]  # for log-probabilities that differ from the policy's

    layout: Any  # it has `ranks` and a readable `str`
    colocated: bool
    dtype: str
    max_model_len: int
    fp8: Fp8 | None = field(default=None, kw_only=True)  # if its weights are quantised
    # The projections whose LoRA adapters it applies itself. Any others reach it merged.
    unmerged: frozenset[str] = field(default=frozenset(), kw_only=True)
    # Whether it drafts tokens with the model's multi-token-prediction layer, and so needs that too.
    drafts: bool = field(default=False, kw_only=True)
    # A clause, if it quantises a part of attention that the policy does not.
    rounds_attention: str | None = field(default=None, kw_only=True)

    @classmethod
    @abstractmethod
    def of(cls, resolved: "ResolvedConfig") -> "EngineSpec": ...

    @classmethod
    def own_overrides(cls, resolved: "ResolvedConfig") -> list[str] | None:
        """The overrides that describe its Megatron model, if that is not the policy's."""
        return None

    @abstractmethod
    def replica_of(self, rank: int) -> int:
        """The replica of one of its ranks. The ranks of a replica get the same requests."""

    @abstractmethod
    def placement_clause(self) -> str:
        """Where it runs, for the end of `check`'s verdict."""

    @abstractmethod
    def start_clause(self) -> str:
        """Where it runs, for the line that announces its start."""

    @property
    def server_size(self) -> int:
        """The ranks whose server processes start and fail together, or 0 if it has no servers."""
        return 0

    @property
    def shares_model(self) -> bool:
        """Whether it runs the policy's own modules, on the policy's ranks."""
        return self.uses_megatron_model and self.colocated

    @property
    def shares_weights(self) -> bool:
        """Whether it samples from the policy's own tensors, and so needs no weight update."""
        return self.shares_model and not self.fp8

    def held_mtp_layers(self, fields: BackendFields) -> int:
        """The multi-token-prediction layers on the policy's ranks: to train, or only to send."""
        return max(fields.mtp.distinct_layers, int(self.drafts))

    def sleeps_on(self, device: str) -> bool:
        """Whether it and the policy's optimizer take turns in the same GPU memory."""
        return self.colocated and not self.shares_model and device != "cpu"

    def gets_changes_only(self, settings: Recipe) -> bool:
        """Whether a weight update sends it only the elements that changed."""
        transport = settings["policy"]["generation"]["refit_transport"]
        return transport in SPARSE_TRANSPORTS and not self.colocated

    def is_updated_after_each_step(self, settings: Recipe) -> bool:
        """Whether it is colocated, and never generates between a training step and an update."""
        return self.colocated and not MaxStaleness.of(settings).steps

    def load(self, module: str) -> Any:
        """Import one of this engine's modules."""
        return importlib.import_module(f"..{module}", type(self).__module__)

    def findings(self, resolved: "ResolvedConfig", kind: str) -> list[Finding]:
        """The findings of one kind of its `EngineRules`."""
        rules: Rules = getattr(self.load("rules").RULES, kind)
        return [finding for rule in rules for finding in rule(resolved, self)]

    def unread_keys(self, resolved: "ResolvedConfig") -> dict[str, str]:
        """The recipe keys that it ignores although they are validated, each with the reason."""
        keys = () if self.fp8 else (f"{self.section}.{name}" for name in self.fp8_keys)
        return dict.fromkeys(keys, "it configures FP8 rollouts")

    @abstractmethod
    def without_merging(self, resolved: "ResolvedConfig") -> str:
        """An override with which it would get the adapters that are now merged as they are."""

    def extra_hf_config(self, resolved: "ResolvedConfig") -> dict[str, Any]:
        """The keys that it needs in the model's config.json beyond those of Transformers."""
        return {}

    def why_unavailable(self, device: str) -> tuple[str, str] | None:
        """Why it cannot start on this machine, as a clause, and how to install it."""
        return None

    def shrunk(
        self, resolved: "ResolvedConfig", device: str, ranks: int
    ) -> TinyEngine | str | None:
        """Its form in a rehearsal with so many ranks, or a clause on why it cannot take part.

        None means that it is the engine of every rehearsal's reference run.
        """
        return None


def adapted(resolved: "ResolvedConfig") -> dict[str, Linear]:
    """The projections that have a LoRA adapter, by their names. None if the model is unknown."""
    peft = resolved.settings["policy"]["megatron_cfg"]["peft"]
    layers = resolved.layers if peft["enabled"] and resolved.source else []
    return {
        projection_name(index, linear): linear
        for index, layer in enumerate(layers)
        for linear in adapted_linears(index, layer, peft)
    }


@functools.cache
def engine_classes() -> dict[str, type[EngineSpec]]:
    """The spec class of every engine, by its folder."""
    package = importlib.import_module("nemo_rl_moe.engines")
    folders = [each.name for each in pkgutil.iter_modules(package.__path__) if each.ispkg]
    return {f: importlib.import_module(f"{package.__name__}.{f}.spec").SPEC for f in folders}


def engine_class(backend: str) -> type[EngineSpec]:
    """The spec class for a value of `policy.generation.backend`, which names its folder.

    The built-in engine answers to `megatron`, and stands in for a backend that `check` refuses.
    """
    return engine_classes().get(backend) or engine_classes()["builtin"]

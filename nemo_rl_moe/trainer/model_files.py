"""Fetch and verify the files of a model: the policy, or one of the roles."""

import logging
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.checkpoint.warm_start import WarmStart
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.models.source import RANDOM, fetch_folder
from nemo_rl_moe.models.stored import StoredWeights
from nemo_rl_moe.models.tensors import HEAD, mtp_shapes, tensor_shapes
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig
from nemo_rl_moe.trainer.chat_setup import about_the_model

logger = logging.getLogger(__name__)

_PART = re.compile(r"((?:(?:model|backbone|language_model|layers)\.)*[^.]*).*", re.DOTALL)


class ModelFiles(NamedTuple):
    folder: Path | None  # in Hugging Face form; None for a random model
    warm_start: WarmStart | None  # if the recipe names a checkpoint or an adapter

    @classmethod
    def without_weights(cls, resolved: ResolvedConfig, earlier: Checkpoint | None) -> "ModelFiles":
        """Find a model's folder, and download only its small files."""
        if not (folder := model_folder(resolved, weights=False)):
            return cls(None, None)
        with about_the_model(resolved):
            if not (warm_start := WarmStart.of(folder, resolved.fields.params_dtype, earlier)):
                return cls(folder, None)
            whose = resolved.as_role.role.name if resolved.is_a_role else "base model"
            logger.info(f"The {whose} is {warm_start}.")
            return cls(warm_start.whole_model(), warm_start)

    @property
    def source(self) -> Path | None:
        """The checkpoint or adapter behind the folder, whose tokenizer is the model's."""
        return self.warm_start.present_source if self.warm_start else None

    def fetch_weights(self, resolved: ResolvedConfig) -> None:
        if self.folder:
            model_folder(resolved, weights=True)
            _check_weights(resolved, self.folder)


def model_folder(resolved: ResolvedConfig, weights: bool) -> Path | None:
    name = resolved.get(MODEL_KEY)
    with about_the_model(resolved):
        return None if name.startswith(RANDOM) else fetch_folder(name, weights)


def _check_weights(resolved: ResolvedConfig, folder: Path) -> None:
    key = "policy.hf_config_overrides.tie_word_embeddings"
    stored = StoredWeights(folder, resolved.model)
    mtp = mtp_shapes(
        resolved.model, resolved.fields, resolved.engine.held_mtp_layers(resolved.fields)
    )
    if mtp and not stored.has(next(iter(mtp))):
        message = (
            f"has no multi-token-prediction layer in its files, which lack {next(iter(mtp))}.\n"
            f"  Set {CFG}.mtp_num_layers=0, and remove any speculative_config."
        )
        raise RecipeError([resolved.at(MODEL_KEY, message)])
    if unused := stored.verify(tensor_shapes(resolved.model, resolved.fields) | mtp):
        fate = "Not trained"
        if resolved.is_a_role:
            fate = f"Left out of the {resolved.as_role.role.name}"
        logger.info(f"{fate}: {_by_part(unused)}.")
    if resolved.model.tied_embeddings and stored.head and not resolved.stated(key):
        from nemo_rl_moe.checkpoint.base import BaseWeights

        if BaseWeights(resolved.model, resolved.fields, folder, 0).has_a_head_of_its_own():
            message = (
                f"has tie_word_embeddings, and an {HEAD} that differs from its embedding.\n"
                f"  Set {key}=false to use it, as Transformers would, or true to drop it."
            )
            raise RecipeError([resolved.at(MODEL_KEY, message)])


def _by_part(tensors: list[str]) -> str:
    """Count tensors by module, as in `mtp (785 tensors), model.visual (333 tensors)`."""
    parts = Counter(_PART.sub(r"\1", name) for name in tensors)
    return ", ".join(f"{part:.60} ({count} tensors)" for part, count in parts.most_common(8))

"""Fold NeMo RL's twin keys: pairs in which one key stands in where the other is not stated."""

from collections.abc import Mapping
from typing import cast

from nemo_rl_moe.config.folding import Folding
from nemo_rl_moe.config.inactive import GENERATION, is_inactive
from nemo_rl_moe.config.keys import Key, key_at, model_sections

_ABSENT = object()
# Each key that the package reads, with its stand-in.
_TWINS = {
    "grpo.adv_estimator.normalize_rewards": "grpo.normalize_rewards",
    "grpo.adv_estimator.use_leave_one_out_baseline": "grpo.use_leave_one_out_baseline",
    f"{GENERATION}.val_temperature": f"{GENERATION}.temperature",
    f"{GENERATION}.val_top_p": f"{GENERATION}.top_p",
    f"{GENERATION}.val_top_k": f"{GENERATION}.top_k",
    "checkpointing.async_save": "policy.megatron_cfg.checkpoint.async_save",
}


def fold_twins(folding: Folding, inactive: Mapping[str, str]) -> None:
    for key, twin in _TWINS.items():
        # A null val_top_k asks for all tokens. Any other null only withdraws a value.
        is_stated = key.endswith("top_k") and folding.get(key, _ABSENT) is not _ABSENT
        if not (is_stated or is_inactive(key, inactive)):
            value = folding.get(twin)
            folding.fill(key, cast(Key, key_at(twin)).default if value is None else value, twin)
    for section in ("policy", *model_sections()):
        norm = folding.get(twin := f"{section}.max_grad_norm", _ABSENT)
        if norm is not _ABSENT and not is_inactive(twin, inactive):
            folding.fill(f"{section}.megatron_cfg.optimizer.clip_grad", norm or 0.0, twin)

"""Rules on the training of multi-token-prediction (MTP) layers."""

from collections.abc import Iterator

from nemo_rl_moe.errors import Finding
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.resolved import ResolvedConfig

_KEY = f"{CFG}.mtp_num_layers"
_OFF = "Set it to 0."


def training(resolved: ResolvedConfig) -> Iterator[Finding]:
    fields, mtp = resolved.fields, resolved.model.mtp
    if not fields.mtp.num_layers:
        if resolved.get(_KEY):
            text = f"has no effect: {CFG}.mtp_loss_scaling_factor is 0."
            yield resolved.at(_KEY, text, "warning")
        return
    if why := resolved.why_no_mtp or _why_not_in_this_run(resolved):
        yield resolved.at(_KEY, f"is unsupported: {why}. {_OFF}", "unsupported")
        return
    assert mtp is not None
    if fields.mtp.distinct_layers > mtp.count:
        yield resolved.at(
            _KEY,
            f"needs as many multi-token-prediction layers, and the model has {mtp.count}. "
            f"Use {mtp.count}, or set {CFG}.mtp_use_repeated_layer=true.",
        )


def _why_not_in_this_run(resolved: ResolvedConfig) -> str | None:
    if resolved.model.scalar_head:
        return "multi-token prediction needs a head over the vocabulary, and this model has none"
    if resolved.get(f"{CFG}.peft.enabled"):
        return "a LoRA adapter has no place for a multi-token-prediction layer"
    return None

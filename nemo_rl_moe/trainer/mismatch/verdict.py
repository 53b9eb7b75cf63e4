"""What the measurements of a mismatch mean: what rounding explains, and what removes a cause."""

from dataclasses import dataclass
from typing import NamedTuple

from nemo_rl_moe.config.inactive import COLOCATED, GENERATION
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.policy_spec import CORRECTION, PolicySpec
from nemo_rl_moe.spec.resolved import ResolvedConfig

REPLAY_ROUTES, REPLAY_SETS = "policy.router_replay.enabled", "loss_fn.sampling_replay"
# A difference is more than rounding if it is this many times what noise of that size causes.
BEYOND_ROUNDING = 3


@dataclass(frozen=True)
class Mismatch:
    """Why the engine and the trainer differ. Each size is a mean absolute log-probability."""

    total: float  # between the engine, and the trainer as the recipe trains
    causes: dict[str, float]  # the change from each alone, largest first
    first_layer: int | None  # whose output differs by more than rounding, counted from 0
    override: str | None  # that removes the largest cause
    advice: str
    tokens: int
    shows_layers: bool
    shows_routes: bool  # if it does not, flipped routes count as `kernels`
    # The share of the keys that an indexer chose on one side only, where the engine records that.
    indexer_disagreement: float | None = None


def rounding_size(spec: PolicySpec) -> float:
    """The relative error that rounding gives a layer's output, on the coarser of the two sides."""
    engine, on_gpu = spec.engine, spec.settings["cluster"]["device"] == "cuda"
    if engine.uses_megatron_model:
        has_fp8_activations = bool(spec.fields.moe_expert_precision)
    else:
        has_fp8_activations = on_gpu and bool(engine.fp8)
    if has_fp8_activations:
        return 2**-5
    if spec.fields.bf16 or engine.dtype != "float32":
        return 2**-8
    return 2**-10 if on_gpu else 2**-17  # a GPU may multiply float32 as TF32


def indexer_rounding_size(spec: PolicySpec) -> float:
    """The relative error of an indexer's scores. On a GPU, vLLM computes them in FP8."""
    in_fp8 = spec.settings["cluster"]["device"] == "cuda" and not spec.engine.uses_megatron_model
    return 2**-5 if in_fp8 else rounding_size(spec)


def split_remainder(
    remainder: float, rounding: float, flips: float | None = None
) -> dict[str, float]:
    """Attribute what is left once the trainer does all that the engine is meant to do.

    `rounding` is the change from noise of rounding's size. If the remainder is far beyond that,
    the engine does not compute with the weights that it was sent. `flips` is the change from such
    noise in the indexers' scores alone, if the model has any.
    """
    expected = max(rounding, flips or 0)  # noise in the layers flips choices too
    explained = remainder if remainder <= BEYOND_ROUNDING * expected else expected
    if flips is None:
        return {"kernels": explained, "weights": remainder - explained}
    indexer = explained * flips / expected if flips else 0.0
    return {"indexer": indexer, "kernels": explained - indexer, "weights": remainder - explained}


class Remedy(NamedTuple):
    override: str | None
    advice: str


def remedy(causes: dict[str, float], resolved: ResolvedConfig) -> Remedy:
    """What removes the first of the causes, which is the largest, from this recipe."""
    if not any(causes.values()):
        return Remedy(None, "No cause changes the log-probabilities of these tokens.")
    engine = resolved.engine
    unquantised = f"{engine.section}.precision=null"
    match next(iter(causes)):
        case "weights":
            shared = unquantised if engine.colocated else f"{COLOCATED}=true"
            return Remedy(
                shared if engine.uses_megatron_model else f"{GENERATION}.backend=megatron",
                "The engine's weights are stale or damaged, or it computes another model from "
                f"them. {engine.mismatch_advice}",
            )
        case "quantisation" if engine.fp8:
            return Remedy(
                unquantised,
                "The engine samples from FP8 weights. To keep some of their speed, leave layers "
                "out with num_first_layers_in_bf16, num_last_layers_in_bf16 or "
                "quantization_ignored_layer_kws.",
            )
        case "quantisation":
            why = "The trainer quantises its experts, and the engine does not."
            return Remedy(f"{CFG}.moe_expert_precision=null", why)
        case "adapter_merge":
            why = "Merging an adapter into the engine's weights rounds part of its change away."
            return Remedy(engine.without_merging(resolved), why)
        case "routing":
            return Remedy(f"{REPLAY_ROUTES}=true", "The two sides choose different experts.")
        case "indexer":
            return Remedy(
                None if resolved.get(CORRECTION) else f"{CORRECTION}=true",
                "Rounding makes the two sides' indexers choose different keys, which are too many "
                "to replay. Importance sampling corrects the loss for that.",
            )
        case "sampling_mask" if not resolved.get(REPLAY_SETS):
            return Remedy(f"{REPLAY_SETS}=true", "Top-k or top-p keeps other tokens on each side.")
        case "sampling_mask":
            return Remedy(
                f"{GENERATION}={{top_k: null, top_p: 1}}",
                "The engine samples from tokens that the trainer's top-k or top-p removes.",
            )
    return _against_rounding(resolved)


def _against_rounding(resolved: ResolvedConfig) -> Remedy:
    engine, fields, head = resolved.engine, resolved.fields, f"{CFG}.fp32_lm_head"
    if engine.dtype != fields.params_dtype or engine.fp8:
        why = "The engine computes in another precision than the trainer."
        return Remedy(f"{engine.section}.precision=null", why)
    if not fields.bf16:
        return Remedy(None, "That is float32's rounding, and needs nothing done.")
    why = "The two sides' kernels round differently."
    if not resolved.get(head):
        return Remedy(f"{head}=true", f"{why} A float32 output layer removes its own part of that.")
    return Remedy(None, f"{why} {CORRECTION} corrects the loss for that.")

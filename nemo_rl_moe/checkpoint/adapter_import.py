"""Merge a PEFT adapter into its base model, and verify the result against PEFT's unmerged model.

PEFT itself loads and merges the adapter, so its options mean what they mean there. The check runs a
few tokens through PEFT's unmerged model, then through the files that were written, and compares the
output of every layer. Both passes hold one decoder layer in memory at a time.

Errors are InputErrors with half a sentence about the adapter, which the caller completes.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from nemo_rl_moe.checkpoint.base import BaseWeights
from nemo_rl_moe.checkpoint.layerwise import LayerwiseModel, is_placeholder, transformers_config
from nemo_rl_moe.checkpoint.model_folder import ShardWriter, new_folder, write_json
from nemo_rl_moe.checkpoint.rounding import RoundingLoss, mark_merged_adapter
from nemo_rl_moe.checkpoint.untrained import UntrainedParts
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.naming import renamed
from nemo_rl_moe.models.source import ModelSource, find_model
from nemo_rl_moe.models.stored import StoredWeights
from nemo_rl_moe.models.tensors import EMBEDDING, HEAD, hash_constants

logger = logging.getLogger(__name__)

_PROBE_SHAPE = 4, 16  # sequences and tokens
# The largest relative error allowed in a token's layer output. A float32 merge leaves about 1e-6.
_TOLERANCE = 1e-4
# The share of tokens that must agree. Rounding can send a token to another expert at a near tie.
_AGREEING_SHARE = 0.9
_VISION_PARTS = ".visual.", ".vision_tower.", ".mm_projector.", ".audio_tower."
_LANGUAGE_MODEL = ".language_model."
# With other initialisations, such as PiSSA and OLoRA, PEFT reads or rewrites the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def import_adapter(adapter: Path, base: Path, out: Path) -> None:
    """Write the adapted model to `out`. Changed tensors are float32, so nothing is rounded away."""
    source = find_model(str(base))
    with _quiet_libraries(base), new_folder(out) as draft:
        base_model = _base_model(base, source.model)
        config = transformers_config(base, base_model)
        unmerged = _adapted_model(adapter, config, _weights(base, base_model))
        tokens = torch.randint(base_model.vocab_size, _PROBE_SHAPE)
        for key in ("image_token_id", "video_token_id", "audio_token_id"):  # not embedded as text
            tokens[tokens == (getattr(config, key, None) or 0)] = 0
        parts = UntrainedParts.of(StoredWeights(base, base_model), base_model.own_fields.num_layers)
        merge = _Merge(unmerged, parts, ShardWriter(draft))
        logits = unmerged.run(tokens, merge.finish_layer)
        merged_model = merge.finish()
        outputs, is_small = merge.outputs, merge.loss.is_noticeable
        del unmerged, merge  # frees the embedding and the output layer

        merged = LayerwiseModel(config, _weights(draft, merged_model))
        error = _largest_error(merged, tokens, outputs, logits)
        write_json(draft / "config.json", parts.config(_merged_config(source, merged_model)))
        parts.copy_processor(draft)
        if is_small:
            mark_merged_adapter(draft)
    logger.info(f"The merged model is PEFT's unmerged one, to a relative error of {error:.0e}.")


def attach_adapter(model: Any, adapter: Path) -> None:
    """Load an adapter into `model` with PEFT, and refuse it if a tensor is missing or unexpected.

    PEFT itself only warns of those, and leaves their layers unadapted.
    """
    from peft import PeftConfig, PeftModel

    base_parameters = set(model.parameters())
    config = PeftConfig.from_pretrained(str(adapter))
    config.inference_mode = True
    wrapped = PeftModel(model, config)
    for parameter in wrapped.parameters():
        if parameter not in base_parameters and is_placeholder(parameter):
            parameter.data = torch.zeros(parameter.shape)  # a copy for `modules_to_save`
    loaded = wrapped.load_adapter(str(adapter), "default", torch_device="cpu")
    faults = []
    if names := loaded.unexpected_keys:
        faults.append(f"{len(names)} of its tensors match nothing in the model, such as {names[0]}")
    if names := loaded.missing_keys:
        faults.append(f"it lacks {len(names)} tensors that its targets need, such as {names[0]}")
    if faults:
        raise InputError(
            f"{', and '.join(faults).replace('.default', '')}. PEFT would leave those layers "
            "unadapted. Save it again from the model as AutoModelForCausalLM loads it"
        )


@contextlib.contextmanager
def _quiet_libraries(base: Path) -> Iterator[None]:
    """Seed and silence PEFT and Transformers in the block, and raise their errors as InputError."""
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        torch.default_generator.manual_seed(0)
        warnings.simplefilter("ignore")  # what they warn of is raised here as an error
        transformers_logging.set_verbosity_error()
        try:
            yield
        except (InputError, OSError):
            raise
        except Exception as error:  # the libraries raise many kinds
            raise InputError(f"PEFT cannot apply it to {base}: {peft_error(error)}") from None
        finally:
            transformers_logging.set_verbosity(verbosity)


def peft_error(error: Exception) -> str:
    """The first two lines of an error, since torch names a misshapen tensor on the second."""
    text = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])
    return f"{text:.400}".rstrip(".") if type(error) is not KeyError else f"it lacks {text}"


def _weights(folder: Path, model: Model) -> BaseWeights:
    return BaseWeights(model, model.own_fields, folder, 0)


def _base_model(folder: Path, model: Model) -> Model:
    """Untie the model if its files hold a distinct output layer, as Transformers does."""
    if model.tied_embeddings and _weights(folder, model).has_a_head_of_its_own():
        return replace(model, tied_embeddings=False)
    return model


def _adapted_model(adapter: Path, config: Any, weights: BaseWeights) -> LayerwiseModel:
    """PEFT's unmerged model, built with a vision tower if the adapter was made with one."""
    from peft import PeftConfig, load_peft_weights

    options = PeftConfig.from_pretrained(str(adapter))
    if options.is_prompt_learning or options.is_adaption_prompt:
        raise InputError("it adds virtual tokens, which cannot be merged into a model's weights")
    for option in ("layer_replication", "alora_invocation_tokens"):
        if getattr(options, option, None):
            raise InputError(f"it has {option}, which cannot be merged into a model's weights")
    names = list(load_peft_weights(str(adapter), device="cpu"))
    if all(any(part in name for part in _VISION_PARTS) for name in names):
        raise InputError("it has no tensor for the text model, which is all that trains here")
    with_tower = hasattr(config, "vision_config") and any(_LANGUAGE_MODEL in each for each in names)
    model = LayerwiseModel(config, weights, with_tower)
    if options.peft_type != "LORA" or options.init_lora_weights not in _PLAIN_INITIALISATIONS:
        _require_memory(model)
        model.load_all()
    attach_adapter(model.hf, adapter)
    return model


def _require_memory(model: LayerwiseModel) -> None:
    needed = sum(slot.tensor.nbytes for slot in model.slots.values())
    if needed > (free := psutil.virtual_memory().available):
        raise InputError(
            f"PEFT loads this kind of adapter with the whole base model in memory, which takes "
            f"{needed / 2**30:.1f} GiB in float32, and {free / 2**30:.1f} GiB are free. Convert it "
            "to plain LoRA, or merge it on a larger machine"
        )


class _Merge:
    """Merges and writes each layer after it has run unmerged, and keeps the unmerged output."""

    def __init__(self, model: LayerwiseModel, parts: UntrainedParts, writer: ShardWriter) -> None:
        self.model, self.untrained, self.writer = model, parts, writer
        self.renames = model.weights.model.naming.in_transformers + parts.renames
        self.outputs: list[Tensor] = []
        self.loss = RoundingLoss()

    def finish_layer(self, index: int, output: Tensor) -> Tensor:
        self.outputs.append(output.clone())
        _merged(self.model.decoder.layers[index])
        self._write(self.model.tensors(index))
        return output

    @torch.no_grad()
    def finish(self) -> Model:
        """Write the tensors outside the layers, and return the merged model's description."""
        hf, description = self.model.hf, self.model.weights.model
        # An adapter on a tied embedding must not be merged into the output layer too.
        for module in hf.get_output_embeddings().modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(parameter.clone(), requires_grad=False))
        hf.set_output_embeddings(_merged(hf.get_output_embeddings()))
        _merged(self.model.decoder)
        tensors = dict(self.model.tensors(None))
        head = hf.get_output_embeddings().weight.detach()
        is_tied = description.tied_embeddings and torch.equal(head, tensors[EMBEDDING])
        self._write((tensors if is_tied else tensors | {HEAD: head}).items())
        for name, values in hash_constants(description, description.own_fields).items():
            self.writer.add(renamed(name, self.renames), torch.tensor(values))
        for name, tensor in self.untrained.tensors(torch.bfloat16):
            self.writer.add(name, tensor)
        self.writer.finish()
        return replace(description, tied_embeddings=is_tied, fp8_block=None, int4_group=None)

    def _write(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, merged in tensors:
            base = self.model.read(name if name in self.model.slots else EMBEDDING)
            if not torch.equal(merged, base):
                self.loss.add(base, merged - base)
            halved = merged.bfloat16()
            exact = halved if torch.equal(halved.float(), merged) else merged
            self.writer.add(renamed(name, self.renames), exact)


def _merged(module: nn.Module) -> nn.Module:
    """Apply PEFT's `merge_and_unload` to one module. Returns it, or the layer that it wrapped."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    if unload := getattr(type(module), "unload_and_optionally_merge_module", None):
        module = unload(module, merge=True, safe_merge=True, adapter_names=None)
    elif isinstance(module, BaseTunerLayer):
        module.merge(safe_merge=True)
        module = module.get_base_layer()
    for name, child in list(module.named_children()):
        setattr(module, name, _merged(child))
    return module


def _largest_error(
    merged: LayerwiseModel, tokens: Tensor, outputs: list[Tensor], logits: Tensor
) -> float:
    """Return the merged model's largest error against the unmerged one, or raise if too large.

    Each layer is given the unmerged model's input, so that errors do not grow with the depth.
    """
    errors = []

    def compare(place: str, found: Tensor, expected: Tensor) -> Tensor:
        by_token = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
        errors.append(float(by_token.quantile(_AGREEING_SHARE)))
        if not errors[-1] <= _TOLERANCE:  # NaN fails too
            raise InputError(
                f"merged, it is not PEFT's unmerged model: their outputs differ by "
                f"{errors[-1]:.1e} at {place}, where {_TOLERANCE:.0e} is allowed. Only an adapter "
                "that can be merged into the weights can start a run"
            )
        return expected

    found = merged.run(tokens, lambda at, output: compare(f"layer {at}", output, outputs[at]))
    compare("the logits", found, logits)
    return max(errors)


def _merged_config(base: ModelSource, merged: Model) -> dict[str, Any]:
    """The base's config.json for its text model, without quantisation."""
    dropped = ("quantization_config", "auto_map", "architectures", "torch_dtype")
    return {name: value for name, value in base.config.items() if name not in dropped} | {
        "model_type": families()[merged.family].exported_type or merged.family,
        "tie_word_embeddings": merged.tied_embeddings,
        "dtype": "float32",
    }

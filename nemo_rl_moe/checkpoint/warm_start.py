"""Start a run from a checkpoint or a PEFT adapter, by way of a Hugging Face folder.

The result is then the run's base model like any other: its reference, and what its adapters adapt.
"""

import hashlib
import logging
import os
import tempfile
from pathlib import Path

import huggingface_hub

from nemo_rl_moe.checkpoint.checksums import digest
from nemo_rl_moe.checkpoint.manifest import MANIFEST, TOKENIZER
from nemo_rl_moe.errors import InputError, first_line
from nemo_rl_moe.models.derived import ADAPTER_CONFIG, adapter_base, checkpoint_in, is_adapter
from nemo_rl_moe.models.source import fetch_folder, read_json_object
from nemo_rl_moe.models.stored import fingerprint

logger = logging.getLogger(__name__)


def tokenizer_folder(folder: Path) -> Path:
    """Of any model's folder. Raises InputError with a clause."""
    if checkpoint := checkpoint_in(folder):
        return checkpoint / TOKENIZER
    if is_adapter(folder) and not (folder / "tokenizer.json").exists():
        return _base_folder(folder, weights=False)
    return folder


def as_whole_model(folder: Path, dtype: str) -> Path:
    """`folder` itself, unless it is a checkpoint or an adapter. Raises InputError with a clause.

    The copy lies in Hugging Face's cache, which a cluster's nodes share for any hub model.
    """
    if checkpoint := checkpoint_in(folder):
        identity = [digest(checkpoint / MANIFEST)]
    elif is_adapter(folder):
        base = _base_folder(folder, weights=True)
        identity = [*map(digest, sorted(folder.glob("adapter_*.*"))), fingerprint(base, 0)]
    else:
        return folder
    name = hashlib.sha256(" ".join([*identity, dtype]).encode()).hexdigest()[:16]
    try:
        whole = huggingface_hub.cached_assets_path("nemo-rl-moe", "models", name) / "model"
        if not whole.exists():
            logger.info(f"Writing {checkpoint or folder} as a whole model, into {whole}.")
            if checkpoint:
                from nemo_rl_moe.checkpoint.export import export

                export(checkpoint, whole, dtype=dtype)
            else:
                _merge(folder, base, dtype, whole)
    except OSError as error:
        raise InputError(f"its copy cannot be written ({error}). Set HF_ASSETS_CACHE") from None
    return whole


def _base_folder(adapter: Path, weights: bool) -> Path:
    name = adapter_base(read_json_object(adapter / ADAPTER_CONFIG))
    try:
        return fetch_folder(name, weights)
    except InputError as error:
        raise InputError(f"it is an adapter of {name}, and {error}") from None


def _merge(adapter: Path, base: Path, dtype: str, out: Path) -> None:
    """With the whole model in this process's memory."""
    try:
        from peft import PeftModel
    except ImportError:
        raise InputError("an adapter needs this package's [peft] extra") from None
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, use_safetensors=True)
        merged = PeftModel.from_pretrained(model, str(adapter)).merge_and_unload(safe_merge=True)
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(adapter))
    except Exception as error:  # the libraries raise many kinds
        raise InputError(f"PEFT cannot merge it into {base}: {first_line(error)}") from None
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        merged.save_pretrained(Path(scratch) / "model")
        tokenizer.save_pretrained(Path(scratch) / "model")
        os.replace(Path(scratch) / "model", out)

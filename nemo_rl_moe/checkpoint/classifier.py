"""Make an exported model with a scalar head load as a Transformers sequence classifier."""

import logging
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

_MODULE = "modeling_classifier"
_CODE = '''\
"""Transformers' generic sequence classifier, for a family that it builds none of its own for."""

from transformers import {config}, {base}
from transformers.modeling_layers import GenericForSequenceClassification


class {name}(GenericForSequenceClassification, {base}):
    config_class = {config}
'''


def padding_token(tokenizer: Any) -> int | None:
    """The token that a reward model's batches are padded with: as in TRL, EOS if none is named."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def finish_classifier(folder: Path, model_type: str) -> dict[str, Any]:
    """Complete a folder that has the weights and the tokenizer, and return keys for its config.

    Transformers reads the score at the last token that is not padding. So the config and the
    tokenizer both name the padding token that training looked past.
    """
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    padding = padding_token(tokenizer)
    if tokenizer.pad_token_id != padding:
        tokenizer.pad_token_id = padding
        tokenizer.save_pretrained(folder)
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return labels | {"pad_token_id": padding} | _architecture(folder, model_type)


def _architecture(folder: Path, model_type: str) -> dict[str, Any]:
    """Name the classifier's class, and write one into the folder if Transformers has none."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
    from transformers.models.auto import modeling_auto

    if name := modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type):
        return {"architectures": [name]}
    config = CONFIG_MAPPING[model_type]
    ancestors = (each.__name__ for each in MODEL_FOR_CAUSAL_LM_MAPPING[config].__mro__)
    base = next(each for each in ancestors if each.endswith("PreTrainedModel"))
    name = base.replace("PreTrainedModel", "ForSequenceClassification")
    code = _CODE.format(name=name, base=base, config=config.__name__)
    (folder / f"{_MODULE}.py").write_text(code, encoding="utf-8")
    logger.info(
        f"Transformers has no sequence classifier for {model_type}, so {_MODULE}.py defines one. "
        "Load it with trust_remote_code=True."
    )
    auto_map = {"AutoModelForSequenceClassification": f"{_MODULE}.{name}"}
    return {"architectures": [name], "auto_map": auto_map}

"""Adapters that PEFT itself has made and saved."""

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM


def adapted(base, config, out, auto=AutoModelForCausalLM, deviation=0.1):
    """Move every trainable tensor at random, save the adapter, and return the unmerged model."""
    torch.manual_seed(0)
    model = get_peft_model(auto.from_pretrained(base, dtype=torch.float32), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * deviation
    model.save_pretrained(out)
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([[1, 2, 3, 10, 4, 0, 9, 7, 7, 12, 5]])).logits

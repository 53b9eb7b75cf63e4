"""The recurrences over packed segments, beside a loop over each segment's tokens."""

import torch

from nemo_rl_moe.mcore import recurrence
from nemo_rl_moe.mcore.segments import Segments


def token_by_token(query, key, value, log_decay, strength, state, erases):
    """One segment. query, key [token, group, 1 or head, width]."""
    outputs = []
    for q, k, v, decay, beta in zip(query, key, value, log_decay.exp(), strength, strict=True):
        state = state * decay[..., None, None]
        written = v - (state @ k[..., None])[..., 0] if erases else v
        state = state + (written * beta[..., None])[..., None] * k[..., None, :]
        outputs.append((state @ q[..., None])[..., 0])
    return torch.stack(outputs), state


def segment_by_segment(*by_token, states, lengths, erases):
    runs = zip(*(each.split(lengths) for each in by_token), states, strict=True)
    outputs, finals = zip(*(token_by_token(*run, erases) for run in runs), strict=True)
    return torch.cat(outputs), torch.stack(finals)


def errors(lengths, erases, shape, multiplied_in=torch.float32):
    """Of our output, final states and each gradient, relative to the loop's in float64."""
    groups, heads, key_width, value_width = shape
    torch.manual_seed(0)
    tokens, results = sum(lengths), []
    drawn = [
        torch.randn(tokens, groups, key_width),
        torch.nn.functional.normalize(torch.randn(tokens, groups, key_width), dim=-1),
        torch.randn(tokens, groups, heads, value_width),
        -torch.logspace(-2, 1.5, groups * heads).view(groups, heads),
        torch.rand(tokens, groups, heads),
        torch.randn(len(lengths), groups, heads, value_width, key_width),
    ]
    weights = torch.randn_like(drawn[2]), torch.randn_like(drawn[5])
    for dtype in (torch.float32, torch.float64):
        leaves = [each.to(dtype).requires_grad_() for each in map(torch.clone, drawn)]
        query, key, value, rate, step, states = leaves
        rest = step, states, Segments(lengths, value.device), multiplied_in
        if dtype == torch.float64:
            by_token = query[:, :, None], key[:, :, None], value, rate * step, step
            found = segment_by_segment(*by_token, states=states, lengths=lengths, erases=erases)
        elif erases:
            found = recurrence.delta_rule(query, key, value, rate * step, *rest)
        else:
            found = recurrence.state_space(query, key, value, rate, *rest)
        total = sum((each * weight).sum() for each, weight in zip(found, weights, strict=True))
        results.append([each.double() for each in (*found, *torch.autograd.grad(total, leaves))])
    return [((a - b).norm() / b.norm()).item() for a, b in zip(*results, strict=True)]

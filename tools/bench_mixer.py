"""Time one recurrent mixer, forward and backward, here and in Transformers, on the CPU.

Both have the same weights and tokens, in float32, with their two projections.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench_moe_layer import peak_bytes, positive, seconds

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.policy.process import prepare_process
from nemo_rl_moe.spec.policy_spec import PolicySpec, Schedule
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.types import RankInfo

COMMON = {"vocab_size": 16, "hidden_size": 512, "intermediate_size": 16, "num_hidden_layers": 1}
# A quarter of Qwen3.5-35B-A3B's heads and an eighth of Nemotron 3 Nano's, at their true widths.
MIXERS = {
    "delta-net": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
    "mamba-2": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M",
        "n_groups": 1,
        "mamba_num_heads": 8,
        "chunk_size": 64,  # faster here than the published 128
    },
}
TOLERANCE = 1e-4
Pass = Callable[[], Any]


def layers(mixer: str) -> tuple[Any, Any]:
    """Ours, as the trainer builds and loads it, and Transformers'."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON, **MIXERS[mixer]))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        one_rank = ["cluster.gpus_per_node=1", "policy.megatron_cfg.expert_model_parallel_size=1"]
        resolved = ResolvedConfig.of(
            read_recipe("quickstart", [f"policy.model_name={folder}", *one_rank])
        )
        spec = PolicySpec.of(resolved, Path(folder), Schedule("rollout", 1), frozenset())
        device = prepare_process(spec, RankInfo(0, Path(), len(os.sched_getaffinity(0))))
        from nemo_rl_moe.mcore import groups
        from nemo_rl_moe.mcore.model import PolicyModel

        groups.leave()  # of the other mixer
        groups.join(spec.layout, 0, torch.distributed.HashStore(), device, seed=0)
        ours = PolicyModel(spec, device).gpt.decoder.layers[0].self_attention
    layer = model.base_model.layers[0]
    return ours, layer.mixer if mixer == "mamba-2" else layer.linear_attn


def passes(ours: Any, theirs: Any, length: int) -> dict[str, Pass]:
    """Each gives its output and its input's gradient."""
    import torch

    from nemo_rl_moe.mcore.attention import AttentionBackend, AttentionMetadata
    from nemo_rl_moe.mcore.segments import Segments

    tokens, gradient = torch.randn(2, length, COMMON["hidden_size"])

    def by_us(hidden: Any) -> Any:
        segments = Segments([length], hidden.device)
        attention_backend = AttentionBackend(
            None, lambda _, inputs, mixer: mixer.scan(inputs, segments, None)[0], None
        )
        resolved = AttentionMetadata(rotation=None, attention_backend=attention_backend)
        return ours(hidden[:, None], packed_seq_params=resolved)[0][:, 0]

    def run(forward: Callable[[Any], Any]) -> Any:
        hidden = tokens.detach().requires_grad_()
        output = forward(hidden)
        output.backward(gradient)
        ours.zero_grad(), theirs.zero_grad()
        return output.detach(), hidden.grad

    return {"ours": lambda: run(by_us), "transformers": lambda: run(lambda x: theirs(x[None])[0])}


def measure(runs: dict[str, Pass], repeats: int) -> dict[str, Any]:
    pairs = zip(*(run() for run in runs.values()), strict=True)
    difference = max(float((a - b).norm() / b.norm()) for a, b in pairs)
    rounds = [
        {name: seconds(run, lambda: None) for name, run in runs.items()} for _ in range(repeats)
    ]
    return {
        "ms": {name: 1000 * statistics.median(each[name] for each in rounds) for name in runs},
        "peak_bytes": {name: peak_bytes(run, on_gpu=False) for name, run in runs.items()},
        "difference": difference,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixers", nargs="+", choices=MIXERS, default=list(MIXERS))
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1024, 10240])
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", KINETO_LOG_LEVEL="6", THP_MEM_ALLOC_ENABLE="1")
    results = []
    for mixer in args.mixers:
        pair = layers(mixer)
        for length in args.tokens:
            found = measure(passes(*pair, length), args.repeats)
            results.append({"mixer": mixer, "tokens": length} | found)
    if args.json:
        print(json.dumps(results, indent=2))
    for each in [] if args.json else results:
        sides = (
            f"{name} {ms:.0f} ms and {each['peak_bytes'][name] / 2**20:.0f} MiB"
            for name, ms in each["ms"].items()
        )
        print(
            f"{each['mixer']}, {each['tokens']:,} tokens: {', '.join(sides)}; "
            f"they differ by {each['difference']:.0e}"
        )
    return int(any(not each["difference"] <= TOLERANCE for each in results))


if __name__ == "__main__":
    sys.exit(main())

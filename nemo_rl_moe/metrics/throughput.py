"""Performance metrics: tokens a second per GPU, share of peak FLOPs (MFU), and peak memory."""

from collections.abc import Mapping, Sequence

from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.hardware import GIB, identify
from nemo_rl_moe.planner.parameters import model_counts, per_layer_table
from nemo_rl_moe.types import Group, Work


class Throughput:
    """Computes rates per GPU. A step's rate counts all GPUs, and a phase's only those it uses."""

    def __init__(self, case: Case, gpu_name: str | None) -> None:
        fields, counts, gpu = case.fields, model_counts(case), identify(gpu_name or "")
        self.policy_ranks, self.generation_ranks = case.layout.ranks, case.generation_ranks
        self.ranks = self.policy_ranks + (case.non_colocated.ranks if case.non_colocated else 0)
        self.ranks += sum(role.layout.ranks for role in case.separate_roles.values())
        self.peak_flops = gpu.flops if gpu and fields.bf16 else None
        table = case.model.vocab_size * fields.hidden_size
        head = fields.hidden_size if case.model.scalar_head else table
        in_layers = counts.dense - table - (0 if case.model.head_is_embedding else head)
        in_layers -= per_layer_table(case)
        chosen = counts.expert * fields.moe_router_topk / (fields.num_moe_experts or 1)
        # Only full-attention layers' scores are counted, not those of sliding-window layers.
        attention = sum(mixer.heads * sum(mixer.head_widths) for mixer in case.full_attention)
        self.flops_of = Work(tokens=2 * (in_layers + chosen), scores=2 * attention, logits=2 * head)

    def flops(self, work: Work) -> float:
        return sum(amount * each for amount, each in zip(work, self.flops_of, strict=True))

    def metrics(
        self,
        trained: Sequence[Group],
        generated: Sequence[Group],
        work: Work,
        seconds: Mapping[str, float],
    ) -> dict[str, float]:
        tokens = sum(
            len(each.tokens) + (0 if each.branches else len(group.prompt.tokens))
            for group in trained
            for each in group.episodes
        )
        sampled = sum(each.num_loss_tokens for group in generated for each in group.episodes)
        rate = sampled / seconds["generation"] / self.generation_ranks
        return {
            **self.of_training(tokens, work, seconds),
            "generation_tokens_per_sec_per_gpu": rate,
        }

    def of_training(
        self, tokens: int, work: Work, seconds: Mapping[str, float]
    ) -> dict[str, float]:
        metrics = {"tokens_per_sec_per_gpu": tokens / seconds["total_step_time"] / self.ranks}
        if self.peak_flops:
            metrics["peak_flops_share"] = (
                self.flops(work) / seconds["policy_training"] / self.policy_ranks / self.peak_flops
            )
        return metrics


def memory_metrics(peak_bytes: Mapping[str, int]) -> dict[str, float]:
    return {f"peak_memory_gib/{phase}": size / GIB for phase, size in peak_bytes.items()}

"""Rules on the models beside the policy: the GPUs that they take, and their vocabulary."""

from collections.abc import Iterator

from nemo_rl_moe.config.roles import REWARD_ROLE, roles_of
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig


def resources(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Require the roles' own GPUs to fit the cluster's nodes, and to leave the policy some."""
    nodes, per_node = resolved.get("cluster.num_nodes"), resolved.get("cluster.gpus_per_node")
    asked = [role.resources for role in roles_of(resolved.recipe) if role.resources]

    def error(key: str, text: str) -> Finding:
        return resolved.recipe.finding("error", key, f"{key} {text}")

    for own in asked:
        if nodes == 1 and (own.nodes or 1) > 1:
            yield error(
                own.key,
                f"asks for {own.nodes} nodes, and cluster.num_nodes = 1 counts those too.\n"
                "  Set its num_nodes to 1, or raise cluster.num_nodes.",
            )
        elif (own.per_node or 0) > per_node:
            yield error(
                own.key,
                f"asks for {own.per_node} GPUs a node, and cluster.gpus_per_node = {per_node}.\n"
                "  Lower its gpus_per_node.",
            )
    if asked and not resolved.placement.roles:
        unit, name, total = ("nodes", "num_nodes", nodes)
        taken = [own.nodes or 1 for own in asked]
        if nodes == 1:
            unit, name, total = ("GPUs", "gpus_per_node", per_node)
            taken = [own.per_node or per_node for own in asked]
        arithmetic = f"{' - '.join(map(str, [total, *taken]))} = {total - sum(taken)}"
        yield error(
            asked[-1].key,
            f"leaves the policy no {unit}.\n  They come out of cluster.{name}: {arithmetic}. "
            f"Lower its {name}, or raise the cluster's.",
        )


def reward_model(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Require a trained head, and ranks of its own where it must score while the policy trains."""
    if not (role := resolved.roles.get(REWARD_ROLE)):
        return
    if role.source and not role.source.is_classifier:
        yield role.at(
            MODEL_KEY,
            "is not a sequence classifier, so its scores would be random.\n"
            "  Name one, or a checkpoint of an `rm` run. An adapter must be merged first.",
        )
    runs_ahead = MaxStaleness.of(resolved.settings).steps and resolved.placement.non_colocated
    if runs_ahead and not role.as_role.role.resources:
        key = "env.reward_model.resources"
        yield resolved.recipe.finding(
            "error",
            key,
            f"{key} is required: generation runs ahead, so episodes are scored while the policy "
            "trains.\n  Give the reward model GPUs of its own with its gpus_per_node or num_nodes.",
        )


def vocabularies(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Compare the sizes of the vocabularies. A run compares the tokenizers too, as it starts."""
    for role in resolved.roles.values():
        if not (resolved.source and role.source and role.as_role.role.reads_episodes):
            continue
        if (theirs := role.model.vocab_size) != (ours := resolved.model.vocab_size):
            yield role.at(
                MODEL_KEY,
                f"has another vocabulary: {theirs:,} tokens, and the policy has {ours:,}.\n"
                "  It is given the policy's token ids. Name a model with the policy's vocabulary.",
            )

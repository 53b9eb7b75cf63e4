"""The `check` command, which validates a recipe without running it."""

from typing import Annotated

import typer

from nemo_rl_moe.checks import check as rules
from nemo_rl_moe.cli.common import (
    AsJson,
    Overrides,
    RecipeName,
    findings_document,
    print_json,
    reporting,
)
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import Finding, inert
from nemo_rl_moe.spec.resolved import MODEL_KEY, NEED_THE_SHAPE, ResolvedConfig

Notes = Annotated[bool, typer.Option("--notes", help="List the keys that have no effect.")]


def with_chat_findings(resolved: ResolvedConfig, findings: list[Finding]) -> list[Finding]:
    """Add the findings from rendering sample chats with the recipe's chat template."""
    if not _has_a_chat_format_to_prove(resolved) or any(map(_prevents_the_proof, findings)):
        return findings
    from nemo_rl_moe.trainer.chat_setup import chat_findings

    return rules.most_serious_first([*findings, *chat_findings(resolved)])


def _has_a_chat_format_to_prove(resolved: ResolvedConfig) -> bool:
    """Whether loading the tokenizer, which takes some seconds, can find anything."""
    template = resolved.get("policy.tokenizer.chat_template")
    return resolved.has_turns or (template is not None and template.lower() != "default")


def _prevents_the_proof(finding: Finding) -> bool:
    """Whether a finding must be fixed before the tokenizer and the sources can be opened."""
    return finding.blocks and finding.key.startswith((MODEL_KEY, "policy.tokenizer", "data"))


def check(
    recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False, notes: Notes = False
) -> None:
    """Report everything that is wrong with a recipe, or that it states to no effect."""
    with reporting(as_json):
        resolved = ResolvedConfig.of(read_recipe(recipe, overrides or ()))
        findings = with_chat_findings(resolved, rules.check(resolved, loading_code=True))
    blocking = sum(finding.blocks for finding in findings)
    has_the_shapes = all(each.source for each in (resolved, *resolved.roles.values()))
    unchecked = [] if has_the_shapes else list(NEED_THE_SHAPE)
    if as_json:
        print_json(findings_document(findings) | ({"unchecked": unchecked} if unchecked else {}))
    else:
        listed = [finding for finding in findings if notes or finding.level != "note"]
        for finding in listed:
            print(inert(f"{finding.level}: {finding}"))
        if unlisted := len(findings) - len(listed):
            keys_have = "keys have" if unlisted > 1 else "key has"
            print(f"note: {unlisted} stated {keys_have} no effect here; --notes lists them.")
        if blocking:
            print(f"{recipe} cannot run: {blocking} to fix.")
        elif unchecked:
            rules_left = "; ".join(unchecked)
            print(f"{recipe} is only partly checked. These need the model's shape: {rules_left}.")
        else:
            print(f"{recipe} can run on {resolved.layout}{resolved.engine.placement_clause()}.")
            for name, role in resolved.roles.items():
                print(inert(f"The {name} runs {role.placement_clause}."))
    raise typer.Exit(2 if blocking else 0)

"""The `plan` command, which prints the planner's memory estimate and proposed layouts."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from nemo_rl_moe.cli.common import AsJson, Overrides, RecipeName, print_json, reporting
from nemo_rl_moe.config.inactive import RESOURCES
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError, RecipeError, inert
from nemo_rl_moe.planner.answer import answer
from nemo_rl_moe.planner.case import IMBALANCE
from nemo_rl_moe.planner.cost import total_seconds, training_seconds
from nemo_rl_moe.planner.hardware import GIB, GPUS, find_device, size_in_bytes
from nemo_rl_moe.planner.search import MOST_NODES
from nemo_rl_moe.spec.engine import engine_class
from nemo_rl_moe.spec.layout import Pool
from nemo_rl_moe.spec.resolved import ResolvedConfig

Gpu = Annotated[str, typer.Option(help=f"{', '.join(GPUS)}, or a rank's memory in GiB.")]
HostMemory = Annotated[
    str | None, typer.Option(metavar="GIB", help="A node's RAM. Without it, that is not judged.")
]
Length = Annotated[
    int | None, typer.Option(min=1, help="The length to assume, in place of the longest allowed.")
]
Imbalance = Annotated[
    float,
    typer.Option(min=1, max=1e6, help="The tokens on the busiest expert rank, over the mean."),
]

_BAR = 30


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpu: Gpu = "h100",
    host_memory: HostMemory = None,
    prompt_tokens: Length = None,
    completion_tokens: Length = None,
    imbalance: Imbalance = IMBALANCE,
    as_json: AsJson = False,
) -> None:
    """Estimate a recipe's memory, and propose layouts that fit. Exits 0 whether it fits or not."""
    with reporting(as_json):
        device = find_device(gpu)
        host = None if host_memory is None else size_in_bytes(host_memory)
        if host_memory is not None and host is None:
            raise InputError(
                f"--host-memory {host_memory} is not a size. "
                "Give a node's RAM in GiB, such as 1024."
            )
        loaded = read_recipe(recipe, overrides or ())
        if invalid := [finding for finding in loaded.findings if finding.blocks]:
            raise RecipeError(invalid)
        assumed = {"prompt": prompt_tokens, "completion": completion_tokens, "imbalance": imbalance}
        found = answer(ResolvedConfig.of(loaded), device, host, **assumed)
    if as_json:
        print_json(found)
    else:
        capacity = found["gpu"]["bytes"]
        sections = [_opening(found)]
        for title, stages in _sides(found):
            sections += [_stages(title, stages, capacity), _terms(stages)]
        sections.append(_advice(found))
        if found["splits"] is not None:
            sections.append(_splits(found))
        print(inert("\n\n".join("\n".join(lines) for lines in sections)))


def _opening(found: dict[str, Any]) -> Iterator[str]:
    assumed, gpu = found["assumed"], found["gpu"]
    if found["cannot_start"]:
        yield from (
            "The recipe's layout cannot start, so these figures are for one that can.",
            *found["cannot_start"],
            "",
        )
    yield (
        f"{found['parameters']:,} parameters, {found['trained_parameters']:,} trained, "
        f"on {found['layout']}."
    )
    if (engine := found["engine"])["stages"]:
        name = engine_class(engine["backend"]).name.replace("the ", "The ", 1)
        where = "the same ranks" if engine["colocated"] else "ranks of its own"
        yield f"{name} generates on {where}: {engine['layout']}."
    for name, role in found["roles"].items():
        where = "the same ranks" if role["colocated"] else "ranks of its own"
        yield f"The {name} has {role['parameters']:,} parameters, on {where}: {role['layout']}."
    yield (
        f"Each rank has {gpu['bytes'] / GIB:.1f} GiB ({gpu['name']}). "
        f"Assumed: {assumed['prompt_tokens']} prompt and {assumed['completion_tokens']} "
        f"completion tokens, and an imbalance of {assumed['imbalance']:g}."
    )
    if not found["stages"][0]["host"]:
        yield "cluster.device is cpu, so a rank's figures are those of its whole process."


def _sides(found: dict[str, Any]) -> list[tuple[str, list[Any]]]:
    """The stages to show, by title. On a shared GPU, the policy's include the engine's terms."""
    engine, on_gpus = found["engine"], bool(found["stages"][0]["host"])
    others = {name: role["stages"] for name, role in found["roles"].items() if role["stages"]}
    if engine["stages"] and not (engine["colocated"] and on_gpus):
        others = {"engine": engine["stages"], **others}
    if not others:
        return [("GiB on a rank", found["stages"])]
    sides = {"policy": found["stages"], **others}
    return [(f"GiB on a rank of the {name}", stages) for name, stages in sides.items()]


def _stages(title: str, stages: list[Any], capacity: int) -> Iterator[str]:
    phases = list(stages[0]["device"])
    yield title
    yield "stage layers" + "".join(f"  {phase}" for phase in phases)
    for index, stage in enumerate(stages):
        sizes = "".join(
            f"{sum(stage['device'][phase].values()) / GIB:{len(phase) + 2}.1f}" for phase in phases
        )
        share = stage["peak_bytes"] / capacity
        bar = ("#" * min(round(share * _BAR), _BAR)).ljust(_BAR, ".") + ("!" if share > 1 else "]")
        yield f"{index:5} {stage['layers']:6}{sizes}  [{bar} {share:4.0%}"


def _terms(stages: list[Any]) -> Iterator[str]:
    index, stage = max(enumerate(stages), key=lambda each: each[1]["peak_bytes"])
    phases = list(stage["device"])
    for place in ("device", "host") if stage["host"] else ("device",):
        names = dict.fromkeys(name for terms in stage[place].values() for name in terms)
        width = max(16, *map(len, names))
        yield f"stage {index}, {place}".ljust(width + 2) + "".join(f"  {each}" for each in phases)
        for name in names:
            sizes = [stage[place][phase].get(name) for phase in phases]
            cells = [f"{size / GIB:.1f}" if size else "-" for size in sizes]
            yield f"  {name:{width}}" + "".join(
                cell.rjust(len(phase) + 2) for cell, phase in zip(cells, phases, strict=True)
            )


def _advice(found: dict[str, Any]) -> Iterator[str]:
    host, largest, fewest = found["host_memory"], found["largest_term"], found["fewest_nodes"]
    if found["fits"]:
        verdict = "It fits"
    elif found["cannot_start"]:
        verdict = "It cannot start"
    else:
        verdict = "It does not fit"
    of_host = f" of {host / GIB:.0f}" if host else ""
    yield (
        f"{verdict}: {found['peak_bytes'] / GIB:.1f} of {found['gpu']['bytes'] / GIB:.1f} GiB "
        f"a rank, and {found['host_bytes'] / GIB:.0f}{of_host} GiB of a node's RAM."
    )
    engine = found["engine"]
    yield from engine["problems"]
    if found["fits"] and engine["waves"] > 1:
        yield (
            f"At the assumed lengths a rollout takes {engine['waves']} waves: a replica runs "
            f"{engine['sequences_at_once']} of its {engine['sequences']} sequences at once."
        )
    if not found["fits"] and (engine["fits"] or not engine["problems"]):
        whose = "" if largest["side"] == "policy" else f"the {largest['side']}'s "
        yield (
            f"The largest term is {largest['term']}, {largest['bytes'] / GIB:.1f} GiB on the "
            f"{largest['where']} ({whose}stage {largest['stage']}, {largest['phase']}). "
            f"It shrinks with {largest['remedy']}."
        )
    others = {"engine": engine, **found["roles"]}
    if short := next((name for name, each in others.items() if not each["fits"]), None):
        yield f"\nNo layout of the policy helps until the {short} fits."
        return
    yield "\nLayouts that fit this cluster, with their modelled step time against this one's:"
    for each in found["alternatives"]:
        ratio = total_seconds(each["seconds"], found["overlapped"]) / _own_seconds(found)
        yield f"  {each['layout']}: {each['peak_bytes'] / GIB:.1f} GiB, {ratio:.2f} x"
        yield f"    {' '.join(each['overrides'])}"
    if not found["alternatives"]:
        yield "  none"
    if fewest is None and engine["splits_a_node"]:
        who, key = ("a role", "its resources") if engine["colocated"] else ("generation", RESOURCES)
        yield (
            f"\nOn more nodes, {who} takes whole ones. "
            f"State cluster.num_nodes and {key}, and plan again."
        )
    elif fewest is None:
        yield f"\nNo cluster of up to {MOST_NODES} such nodes fits it."
    else:
        peak = fewest["peak_bytes"] / GIB
        yield f"\nThe fewest nodes: {fewest['nodes']}, as {fewest['layout']}: {peak:.1f} GiB"
        yield f"    {' '.join(fewest['overrides'])}"


def _splits(found: dict[str, Any]) -> Iterator[str]:
    yield "Splits of this cluster that fit, with their modelled step time against this one's:"
    for each in found["splits"]:
        ratio = total_seconds(each["seconds"], overlapped=True) / _own_seconds(found)
        yield (
            f"  {Pool(**each['training'])} to train, as {each['layout']}; "
            f"{Pool(**each['generation'])} to generate, as {each['engine_layout']}"
        )
        yield f"    {_by_side(each['seconds'])}: {ratio:.2f} x"
        yield f"    {' '.join(each['overrides'])}"
    if not found["splits"]:
        yield "  none"
    in_turn = "" if found["overlapped"] else ", in turn"
    yield from (
        f"This one: {_by_side(found['seconds'])}{in_turn}.",
        "On a split, a step lasts as long as its slower side. The seconds come from FLOPs and",
        "bandwidths at the assumed lengths, without weight updates or rewards, and have not been",
        "measured on GPUs. Give a run's mean length as --completion-tokens.",
    )


def _own_seconds(found: dict[str, Any]) -> float:
    return total_seconds(found["seconds"], found["overlapped"])


def _by_side(seconds: dict[str, float]) -> str:
    return f"training {training_seconds(seconds):.1f} s, generation {seconds['generation']:.1f} s"

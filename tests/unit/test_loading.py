"""Inheritance, interpolation and overrides, and what the loader refuses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.config import RecipeError, load_recipe
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.config.loading import read_recipe


def test_later_parents_win_and_lists_replace(write):
    write(
        "a.yaml",
        "grpo: {seed: 1, max_num_steps: 1, val_period: 1}\n"
        "policy: {generation: {stop_token_ids: [1, 2]}}",
    )
    write("sub/b.yaml", "defaults: c.yaml\npolicy: {generation: {stop_token_ids: [3]}}")
    write("sub/c.yaml", "grpo: {seed: 2, max_num_steps: 2}")
    assert load_recipe(write("child.yaml", "defaults: [a.yaml, sub/b.yaml]\ngrpo: {seed: 3}")) == {
        "grpo": {"seed": 3, "max_num_steps": 2, "val_period": 1},
        "policy": {"generation": {"stop_token_ids": [3]}},
    }


def test_override_replaces_a_top_level_section_and_a_nested_one_warns(write):
    write("a.yaml", "grpo: {seed: 1, val_period: 1}\npolicy: {generation: {top_k: 5}}")
    text = "defaults: a.yaml\ngrpo: {_override_: true, seed: 2}\n"
    text += "policy:\n  generation:\n    _override_: true\n    top_p: 0.5"
    recipe = read_recipe(write("b.yaml", text))
    assert recipe.stated == {
        "grpo": {"seed": 2},
        "policy": {"generation": {"top_k": 5, "top_p": 0.5}},
    }
    assert [(f.level, f.source[-8:]) for f in recipe.findings] == [("warning", "b.yaml:5")]
    assert recipe.source("grpo.val_period") == ""


def test_a_mandatory_value_must_be_supplied_and_never_replaces_one(write):
    parent = write("a.yaml", "grpo:\n  seed: ???\n  max_num_steps: ${.seed}")
    with pytest.raises(RecipeError, match=r"a\.yaml:2: grpo\.seed is `\?\?\?`"):
        load_recipe(parent)
    assert load_recipe(parent, ["grpo.seed=4"]) == {"grpo": {"seed": 4, "max_num_steps": 4}}
    assert (
        load_recipe(write("b.yaml", "defaults: quickstart\ngrpo: {max_num_steps: '???'}"))["grpo"][
            "max_num_steps"
        ]
        == 250
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${grpo.seed}", 6),
        ("${.seed}", 6),
        ("${..cluster.num_nodes}", 4),
        ("${add:${.seed}, ${mul:2, ${cluster.num_nodes}}}", 14),
        ("${div:${.seed}, 2}", 3),
        ("${max:${.seed}, 9}", 9),
        ("${oc.env:NRM_STEPS}", 17),
        ("${oc.decode:${oc.env:NRM_STEPS}}", 17),
        ("${oc.env:NRM_UNSET,5}", 5),
    ],
)
def test_interpolation_sees_the_final_values(write, monkeypatch, text, value):
    monkeypatch.setenv("NRM_STEPS", "17")
    path = write("a.yaml", f"cluster: {{num_nodes: 4}}\ngrpo:\n  seed: 1\n  max_num_steps: {text}")
    found = load_recipe(path, ["grpo.seed=6"])["grpo"]["max_num_steps"]
    assert (found, type(found)) == (value, int)


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("+grpo.seed=7", 7),
        ("++policy.megatron_cfg.optimizer.lr=1e-6", 1e-6),
        ("grpo.val_at_start=True", True),
        ("policy.generation.top_k=null", None),
        ("policy.generation.stop_strings=[a, 'b c']", ["a", "b c"]),
        ("logger.log_dir=runs/a=b: #1", "runs/a=b: #1"),
        ("logger.log_dir=2026-12-25", "2026-12-25"),
        ("logger.log_dir=2026", "2026"),
        ("logger.log_dir=logs/${grpo.max_num_steps}", "logs/250"),
        ("data.train=[{data_path: a}, {data_path: b}]", [{"data_path": "a"}, {"data_path": "b"}]),
    ],
)
def test_overrides(override, value):
    assert (
        lookup(load_recipe("quickstart", [override]), override.lstrip("+").partition("=")[0])
        == value
    )


def test_an_override_reaches_into_a_list():
    recipe = load_recipe(
        "quickstart", ["data.train=[{data_path: a}, {data_path: b}]", "data.train.1.split=x"]
    )
    assert recipe["data"]["train"] == [{"data_path": "a"}, {"data_path": "b", "split": "x"}]


PLAIN = (
    "# café\npolicy:\n  megatron_cfg:\n    moe_grouped_gemm: True\n    optimizer:\n      lr: 1e-6\n"
)


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        PLAIN.encode("cp1252"),
        f"%YAML 1.1\n---\n{PLAIN}...\n".encode(),
        f"---\n{PLAIN}---\n".encode(),
        PLAIN.replace(": True", ":\tyes\t# on").replace("1e-6", '"1.0E-6"').encode(),
        b'{"policy": {"megatron_cfg": {<<: {"moe_grouped_gemm": true}, '
        b'"optimizer": {"lr": 1e-06}}}}',
    ],
)
def test_any_way_of_saving_reads_the_same(write, saved):
    expected = {"policy": {"megatron_cfg": {"moe_grouped_gemm": True, "optimizer": {"lr": 1e-6}}}}
    assert load_recipe(write("a.yaml", saved)) == expected


def doubling(first, step):
    return (
        "logger:\n  wandb:\n"
        + f"    k0: {first}\n"
        + "".join(f"    k{i + 1}: {step(i)}\n" for i in range(40))
    )


REFUSED = {
    "cycle": ("defaults: a.yaml", r"a\.yaml:1: .*cycle: a\.yaml -> a\.yaml"),
    "missing parent": (
        "\ndefaults: quickstrat",
        r"a\.yaml:2: .*not found.*Did you mean quickstart",
    ),
    "duplicate": (
        "grpo:\n  seed: 1\n  seed: 2",
        r"a\.yaml:3: grpo\.seed is a duplicate key: line 2",
    ),
    "tab": ("grpo:\n\tseed: 1", r"a\.yaml:2: .*tab"),
    "odd space": ("defaults:\xa0quickstart\ngrpo: {}", r"a\.yaml:1: .*non-breaking"),
    "syntax": ("grpo: [1", "not valid YAML"),
    "two documents": ("grpo: {}\n---\ngrpo: {}", "second YAML document"),
    "empty": ("# nothing\n", "is a YAML mapping"),
    "binary": (b"\x80\x81\x8d\x00\x01\x02", "not a text file"),
    "tag": ("grpo: !!python/name:os.system x", "tag"),
    "nan": ("loss_fn:\n  ratio_clip_max: .nan", r"a\.yaml:2: .*not a finite number"),
    "quoted nan": ("loss_fn:\n  ratio_clip_max: NaN", r"a\.yaml:2: .*finite number"),
    "boolean size": (
        "cluster:\n  num_nodes: true",
        r"a\.yaml:2: cluster\.num_nodes = true .*integer",
    ),
    "fractional size": ("cluster: {num_nodes: 1.5}", "integer"),
    "zero size": ("cluster: {num_nodes: 0}", "greater than or equal to 1"),
    "value for a section": ("policy: 3", "policy = 3 .*section"),
    "wrong type in a list": (
        "data:\n  train:\n    - repeat: no",
        r"a\.yaml:3: data\.train\.0\.repeat = false",
    ),
    "wrong section": (
        "policy:\n  moe_grouped_gemm: true",
        r"Did you mean policy\.megatron_cfg\.moe_grouped_gemm",
    ),
    "dotted key": ("grpo.seed: 1", "nested sections"),
    "list over a section": ("defaults: quickstart\ndata:\n  train: [{data_path: a}]", "_override_"),
    "size": ("#" * (1 << 20) + "\n", "over 1 MiB"),
    "nesting": ("grpo: " + "[" * 100_000, "limit of 20 levels"),
    "alias growth": (
        doubling("&a0 [1]", lambda i: f"&a{i + 1} [*a{i}, *a{i}]"),
        "limit of 10000 values",
    ),
    "alias cycle": ("grpo: &a [*a]", "limit of"),
    "interpolation growth": (
        doubling("x", lambda i: f"${{.k{i}}}${{.k{i}}}"),
        "grows past the limit",
    ),
    "growth by arithmetic": ("logger: {log_dir: '${mul:abc,999999999999}'}", "two numbers"),
    "interpolation cycle": ("grpo: {seed: '${.val_period}', val_period: '${.seed}'}", "cycle"),
    "unknown reference": (
        "grpo:\n  seed: ${grpo.sed}",
        r"a\.yaml:2: .*does not state.*Did you mean seed",
    ),
    "unknown resolver": ("grpo: {seed: '${eval:1}'}", "resolver eval is unknown"),
    "malformed": ("grpo:\n  seed: ${oops", r"a\.yaml:2: grpo\.seed"),
    "division by zero": ("grpo: {seed: '${div:1,0}'}", "division by zero"),
    "unset variable": (
        "logger: {log_dir: '${oc.env:NRM_UNSET}'}",
        "environment variable NRM_UNSET",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_place_and_the_cause(write, name):
    text, message = REFUSED[name]
    with pytest.raises(RecipeError, match=message):
        load_recipe(write("a.yaml", text))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.seed", "not KEY=VALUE"),
        ("=1", "not KEY=VALUE"),
        ("grpo.seed=", "no value"),
        ("grpo.sed=1", "mean seed"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(RecipeError, match=f"command line: .*{message}"):
        load_recipe("quickstart", [override])


def test_a_typo_in_a_parent_is_placed_there(write):
    write(
        "parent.yaml", "defaults: quickstart\npolicy:\n  megatron_cfg:\n    moe_grouped_gem: true"
    )
    with pytest.raises(
        RecipeError, match=r"parent\.yaml:4: .*moe_grouped_gem .*Did you mean moe_grouped_gemm\?"
    ):
        load_recipe(write("child.yaml", "defaults: parent.yaml"))


@given(
    st.sampled_from(["grpo", "grpo.seed", "data.train", "logger.log_dir"]),
    st.text("a1.-$ {}[]:,'\"\\?*&!", max_size=8),
)
def test_any_override_loads_or_is_refused(key, text):
    try:
        assert "policy" in load_recipe("quickstart", [f"{key}={text}"])
    except RecipeError as error:
        assert all(finding.message for finding in error.findings)

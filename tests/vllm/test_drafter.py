"""vLLM drafts with the model's multi-token-prediction layer, which every update reaches."""

import pytest
import torch

from nemo_rl_moe.spec.layout import Layout
from tests.distributed.test_export import export
from tests.distributed.test_layouts import LORA
from tests.support import official_vllm
from tests.support.families import family
from tests.support.mtp import Oracle
from tests.support.rig import cfg
from tests.support.runs import Run
from tests.support.vllm import VLLM, assert_engines_agree, vllm_cfg

DRAFTS = "policy.generation.vllm_kwargs.speculative_config={method: mtp, num_speculative_tokens: 2}"
TRAINED = cfg(mtp_num_layers=2, mtp_use_repeated_layer=True)
BRIEF = "grpo.max_num_steps=2"
# In vLLM's process, this saves the drafter's inputs and logits for the latest prompt.
RECORDER = """
import os, torch

def record(module, _arguments, named, output):
    positions = named.get("positions") if type(module).__name__.endswith("MTP") else None
    if positions is not None and positions[:3].tolist() == [0, 1, 2]:
        logits = module.compute_logits(output[:3].clone())
        inputs = named["input_ids"][:3], named["hidden_states"][:3]
        torch.save([each.clone() for each in (*inputs, logits)], os.environ["DRAFTED"])

torch.nn.modules.module.register_module_forward_hook(record, with_kwargs=True)
"""


@pytest.mark.rotating
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_drafter_has_the_latest_weights_whether_it_trains_or_not(rig, write, tmp_path):
    write("sitecustomize.py", RECORDER)
    record = tmp_path / "drafted.pt"
    probe = vllm_cfg(env_vars={"PYTHONPATH": str(tmp_path), "DRAFTED": str(record)})
    stages = {
        "trained": [*family("glm4_moe"), *TRAINED],
        "untrained": [f"policy.model_name={tmp_path / 'trained' / 'out'}"],
    }
    for name, stated in stages.items():
        run = Run(rig, tmp_path / name, *VLLM, DRAFTS, *probe, *stated, BRIEF).train()
        assert_engines_agree(run.metrics())
        export(run.checkpoints / "step_1", run.folder / "out")  # those weights sampled last
        oracle, (tokens, hidden, logits) = Oracle(run.folder / "out"), torch.load(record)
        embedded = oracle.model.model.embed_tokens(tokens[None].long()).detach()
        embedded[:, 0] = 0  # as vLLM has it
        drafted = oracle.mtp.forward_layer(
            0, hidden[None], torch.arange(3)[None], None, inputs_embeds=embedded
        )
        torch.testing.assert_close(logits, oracle.model.lm_head(drafted[0]), atol=1e-4, rtol=0)
        record.unlink()


@pytest.mark.rotating
def test_the_engines_agree_while_vllm_drafts_for_an_adapter(rig):
    stated = *family("kimi_k2", qk_nope_head_dim=24), *LORA, "policy.generation.top_p=0.9"
    assert_engines_agree(rig.trace(*VLLM, DRAFTS, *stated, BRIEF).metrics)


@pytest.mark.rotating
def test_the_engines_agree_at_another_temperature_while_two_ranks_draft(rig):
    stated = *family("glm4_moe"), "policy.generation.temperature=0.7"
    stated += (
        *vllm_cfg(tensor_parallel_size=2),
        "policy.generation.vllm_kwargs.async_scheduling=false",
    )
    assert_engines_agree(rig.trace(*VLLM, DRAFTS, *stated, BRIEF, layout=Layout(2)).metrics)


@pytest.mark.rotating
def test_the_newest_vllm_takes_the_drafter_too(rig, tmp_path):
    newest = official_vllm.VERSIONS[-1]
    in_its_place = vllm_cfg(env_vars=official_vllm.variables(newest, "cpu", tmp_path))
    stated = *family("glm4_moe"), *TRAINED, *in_its_place, "policy.generation.max_new_tokens=4"
    assert_engines_agree(rig.trace(*VLLM, DRAFTS, *stated, BRIEF).metrics)
    assert official_vllm.version_that_ran(tmp_path) == newest

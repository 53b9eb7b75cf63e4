"""Overrides that give the quickstart teachers, and what distillation's tests compare with."""

import json
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from nemo_rl_moe.cluster.host import name_of
from nemo_rl_moe.spec.layout import FIELDS
from tests.support.nemo_rl_source import definitions

SECTION = {"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "max_num_steps": 3}
PLACEMENT = "on_policy_distillation.non_colocated_teachers"


def top_k(teacher, k=5, **loss):
    return [
        "grpo=null",
        f"distillation={json.dumps(SECTION | {'topk_logits_k': k})}",
        f"teacher.model_name={teacher}",
        *(f"loss_fn.{name}={json.dumps(value)}" for name, value in loss.items()),
    ]


def opd(**teachers):
    """A source for each teacher, of the teacher's name."""
    drills = [{"dataset_name": "DigitReversal", "name": name} for name in teachers]
    models = {name: str(model) for name, model in teachers.items()}
    return [
        "grpo.adv_estimator.name=opd",
        "loss_fn.reference_policy_kl_penalty=0",
        f"data.train={json.dumps(drills)}",
        "on_policy_distillation.enabled=true",
        f"on_policy_distillation.teacher_model_by_agent_name={json.dumps(models)}",
    ]


def in_layout(section, layout):
    sizes = {name: getattr(layout, short) for short, name in FIELDS.items()}
    return [f"{section}={json.dumps(sizes | {'sequence_parallel': layout.tp > 1})}"]


def dense_kl(student, teacher, k, kl_type, mixed_kl_weight=0.5, zero_outside_topk=False):
    """Each row's loss, from whole logits and by the definition of a KL."""
    kept = torch.zeros_like(teacher, dtype=torch.bool).scatter(1, teacher.topk(k).indices, True)
    q = teacher.masked_fill(~kept, -torch.inf).log_softmax(1).masked_fill(~kept, -100)
    p = student.log_softmax(1)
    if not zero_outside_topk:
        p = student.masked_fill(~kept, -torch.inf).log_softmax(1).masked_fill(~kept, -100)
    forward, reverse = (q.exp() * (q - p)).sum(1), (p.exp() * (p - q)).sum(1)
    weight = {"forward": 1, "reverse": 0, "mixed": mixed_kl_weight}[kl_type]
    return weight * forward + (1 - weight) * reverse


class _InFloat64:
    """torch, for a function that would cast its input to float32."""

    float32 = torch.float64

    def __getattr__(self, name):
        return getattr(torch, name)


def nemo_rls_loss(outside_data, student, teacher, k, cfg):
    """NeMo RL's own loss, on the logits of one sequence in which every token has loss."""
    import torch.distributed.tensor  # its code asks whether the logits are a DTensor

    files = ["loss/loss_functions.py", "utils.py", "../distributed/model_utils.py"]
    names = ["DistillationLossFn", "masked_mean", "get_distillation_topk_logprobs_from_logits"]
    theirs = definitions(outside_data, files, names)
    theirs.masked_mean.__globals__["torch"] = _InFloat64()
    student, teacher = (torch.cat([each, each[:1]])[None] for each in (student, teacher))
    inputs = theirs.get_distillation_topk_logprobs_from_logits(
        student, *teacher.topk(k), cfg.zero_outside_topk, cfg.zero_outside_topk
    )
    mask = torch.ones(student.shape[:2])
    data = {"input_ids": mask, "token_mask": mask, "sample_mask": torch.ones(1)}
    count = student.shape[1] - 1
    return theirs.DistillationLossFn(cfg)(*inputs, data, 1, count - 1e-8)[0]  # it adds 1e-8


class _Logits(TorchDispatchMode):
    """Watches the float32 tensors whose rows are `width` logits, and every tensor's sizes."""

    def __init__(self, width):
        super().__init__()
        self.width, self.alive, self.most_rows, self.longest_side = width, {}, 0, 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.dim() < 2:
                continue
            self.longest_side = max(self.longest_side, *tensor.shape)
            is_logits = tensor.shape[-1] == self.width and tensor.is_contiguous()
            if is_logits and tensor.dtype == torch.float32:
                storage = tensor.untyped_storage()
                if storage.nbytes() % (4 * self.width) == 0:  # not a part of DDP's buffer
                    self.alive[StorageWeakRef(storage)] = storage.nbytes() // (4 * self.width)
        self.alive = {key: rows for key, rows in self.alive.items() if not key.expired()}
        self.most_rows = max(self.most_rows, sum(self.alive.values()))
        return result


def _watched(worker, width, function, *arguments):
    from nemo_rl_moe.mcore import spans

    def mask(*sizes, of_attention=spans._LowerRight):
        with _disable_current_modes():  # a subclass of Tensor cannot be made under a mode
            return of_attention(*sizes)

    with mock.patch.object(spans, "_LowerRight", mask), _Logits(width) as seen:
        return function(worker, *arguments), (seen.most_rows, seen.longest_side)


class WatchingLogits:
    """A cluster that notes, for each `score` and `train`, what `_Logits` saw on each rank."""

    def __init__(self, cluster, width):
        self.cluster, self.width, self.seen = cluster, width, []

    def start(self, *arguments):
        self.cluster.start(*arguments)
        return self

    def __getattr__(self, name):
        return getattr(self.cluster, name)

    def call(self, function, arguments, poll=None):
        if name_of(function) not in ("score", "train"):
            return self.cluster.call(function, arguments, poll)
        answers = self.cluster.call(_watched, [(self.width, function, *own) for own in arguments])
        self.seen += [seen for _, seen in answers]
        return [result for result, _ in answers]

"""Fold a model's DTensor keys onto its `megatron_cfg`, which then gives the same training."""

from collections.abc import Mapping
from typing import NamedTuple

from nemo_rl_moe.config.folding import Folding, respell
from nemo_rl_moe.config.inactive import is_inactive
from nemo_rl_moe.config.keys import leaves, model_sections
from nemo_rl_moe.config.merging import COMMAND_LINE
from nemo_rl_moe.errors import Finding


class AdamClass(NamedTuple):
    """How an optimizer class decays the weights, and by how much unless it is told."""

    decoupled_weight_decay: bool
    weight_decay: float


OPTIMIZERS = {
    "torch.optim.AdamW": AdamClass(True, 0.01),
    "torch.optim.Adam": AdamClass(False, 0.0),
    "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam": AdamClass(True, 0.0),
}
_DEFAULT_LR = 1e-3  # of all three. Their default betas and eps are also Megatron's

# Keys of `megatron_cfg`, each with the key of the model's section that means the same.
_TWINS = {
    "tensor_model_parallel_size": "dtensor_cfg.tensor_parallel_size",
    "context_parallel_size": "dtensor_cfg.context_parallel_size",
    "expert_model_parallel_size": "dtensor_cfg.expert_parallel_size",
    "sequence_parallel": "dtensor_cfg.sequence_parallel",
    "activation_checkpointing": "dtensor_cfg.activation_checkpointing",
    "env_vars": "dtensor_cfg.env_vars",
    "optimizer.optimizer_cpu_offload": "dtensor_cfg.cpu_offload",
    "optimizer.lr": "optimizer.kwargs.lr",
    "optimizer.adam_eps": "optimizer.kwargs.eps",
    "optimizer.weight_decay": "optimizer.kwargs.weight_decay",
    "optimizer.exp_avg_dtype": "optimizer.kwargs.exp_avg_dtype",
    "optimizer.exp_avg_sq_dtype": "optimizer.kwargs.exp_avg_sq_dtype",
    "peft.enabled": "dtensor_cfg.lora_cfg.enabled",
    "peft.dim": "dtensor_cfg.lora_cfg.dim",
    "peft.alpha": "dtensor_cfg.lora_cfg.alpha",
    "peft.target_modules": "dtensor_cfg.lora_cfg.target_modules",
    "peft.exclude_modules": "dtensor_cfg.lora_cfg.exclude_modules",
}
# What the DTensor backend always does, in the keys of `megatron_cfg`.
_IMPLIED = {
    "enabled": True,
    "expert_tensor_parallel_size": 1,
    "optimizer.use_distributed_optimizer": True,
    "optimizer.decay_norms_and_biases": True,
    "distributed_data_parallel_config.grad_reduce_in_fp32": True,
    "peft.module_names": "huggingface",
}


def fold_dtensor(folding: Folding, inactive: Mapping[str, str]) -> None:
    """Fold each model that names the DTensor backend, and warn of it once."""
    sections = [
        section
        for section in ("policy", *model_sections())
        if not is_inactive(f"{section}.dtensor_cfg", inactive)
    ]
    for section in sections:
        _Model(folding, section).fold()
    if not sections:
        return
    key = f"{sections[0]}.dtensor_cfg.enabled"
    message = (
        f"{key} = true names the DTensor backend, which is not built, so Megatron runs with its "
        "settings. `explain` shows them.\n"
        "  FSDP shards the weights and Megatron does not, so see whether `plan` says that it fits."
    )
    if any(folding.get(f"{section}.megatron_cfg.peft.enabled") for section in sections):
        message += (
            "\n  LoRA is Megatron's: q, k and v share one A matrix, as do gate and up, and the "
            "output layer has no adapter."
        )
    folding.report("warning", key, message)


class _Model:
    """The folding of one model's section, such as `policy` or `teacher`."""

    def __init__(self, folding: Folding, section: str) -> None:
        self.folding, self.section = folding, section
        self.ours, self.theirs = f"{section}.megatron_cfg", f"{section}.dtensor_cfg"

    def fold(self) -> None:
        folding, overridden = self.folding, self._overridden_keys()
        self._report_megatron_cfg()
        folding.move(self.ours, f"{self.theirs}.on_megatron")
        for name, twin in _TWINS.items():
            if folding.get(key := f"{self.ours}.{name}") is None:
                folding.aliases[key] = twin = f"{self.section}.{twin}"
                folding.fill(key, folding.get(twin), twin)
        for name, value in _IMPLIED.items():
            self._fill(name, value, f"{self.theirs}.enabled")
        self._layers()
        self._optimizer()
        self._lora()
        for key in overridden:
            message = (
                f"{key} has no effect: {self.theirs}.enabled is true. "
                f"State {respell(key, folding.aliases)}."
            )
            folding.findings.append(Finding("warning", key, message, COMMAND_LINE))

    def _fill(self, name: str, value: object, origin: str) -> None:
        self.folding.fill(f"{self.ours}.{name}", value, origin)

    def _overridden_keys(self) -> list[str]:
        """The settings of the disabled `megatron_cfg` that the command line states."""
        return [
            key
            for key, value in leaves(self.folding.get(self.ours), self.ours)
            if value is not None and key != f"{self.ours}.enabled"
            if any(each.source == COMMAND_LINE for each in self.folding.statements.get(key, ()))
        ]

    def _report_megatron_cfg(self) -> None:
        if self.folding.get(switch := f"{self.ours}.enabled"):
            message = f"{switch} and {self.theirs}.enabled are both true. Set one to false."
            self.folding.report("error", switch, message)
        elif self.folding.get(self.ours):
            message = f"{self.ours} has no effect: {self.theirs}.enabled is true."
            self.folding.report("note", self.ours, message)

    def _layers(self) -> None:
        folding, switch = self.folding, f"{self.theirs}.sequence_parallel"
        # DTensor ignores sequence parallelism without TP, where Megatron refuses it.
        if folding.get(switch) and folding.get(f"{self.ours}.tensor_model_parallel_size", 1) == 1:
            folding.put(f"{self.ours}.sequence_parallel", False, switch)
        gate = f"{self.theirs}.automodel_kwargs.backend.gate_precision"
        if precision := folding.get(gate):
            self._fill("moe_router_dtype", "fp64" if "64" in precision else "fp32", gate)
        if folding.get(head := f"{self.theirs}.moe_parallelizer.lm_head_precision"):
            self._fill("fp32_lm_head", True, head)

    def _optimizer(self) -> None:
        """Fill in what the class implies. `check` refuses a class that is not in OPTIMIZERS."""
        name, betas = f"{self.section}.optimizer.name", f"{self.section}.optimizer.kwargs.betas"
        for number, beta in enumerate(self.folding.get(betas) or (), start=1):
            self._fill(f"optimizer.adam_beta{number}", beta, betas)
        if not self.folding.get(name):
            return
        self._fill("optimizer.lr", _DEFAULT_LR, name)
        if adam := OPTIMIZERS.get(self.folding.get(name)):
            for field, value in {"optimizer": "adam", **adam._asdict()}.items():
                self._fill(f"optimizer.{field}", value, name)

    def _lora(self) -> None:
        folding, lora = self.folding, f"{self.theirs}.lora_cfg"
        if method := folding.get(key := f"{lora}.lora_A_init"):
            self._fill("peft.lora_A_init_method", method.replace("uniform", "kaiming"), key)
        if not folding.get(f"{lora}.enabled"):
            return
        lists = [f"{self.ours}.peft.{name}" for name in ("target_modules", "exclude_modules")]
        lists = [key for key in lists if key in folding.aliases]  # on_megatron states the others
        stated = [key for key in lists if folding.get(key)]
        if folding.get(switch := f"{lora}.match_all_linear"):
            for key in stated:
                folding.put(key, [], switch)
                message = f"{folding.aliases[key]} has no effect: {switch} is true."
                folding.report("warning", folding.aliases[key], message)
        elif len(lists) == 2 and not stated:
            folding.put(lists[0], ["*_proj"], f"{lora}.enabled")

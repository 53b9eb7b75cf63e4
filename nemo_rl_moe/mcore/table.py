"""An embedding table too large for one rank, whose rows are split over the experts' ranks."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from torch import Tensor, nn

from nemo_rl_moe.mcore.parameters import local_parameter
from nemo_rl_moe.models.weights import Table
from nemo_rl_moe.moe.permutation import Reordering, sort_keys


def table_group(config: Any) -> Any:
    """The ranks that split a table: EP x ETP, or a whole stage if the experts are sharded."""
    if config.moe_shard_expert_weights:
        return parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
    return parallel_state.get_expert_tensor_and_model_parallel_group()


class SplitTable(nn.Module):
    """One rank's consecutive rows of a table. All ranks of its group look up rows together."""

    def __init__(self, config: Any, spec: Table) -> None:
        super().__init__()
        self.group, (rows, width) = table_group(config), spec.shape
        self.weight = local_parameter(config, math.ceil(rows / self.group.size()), width)

    def forward(self, rows: Tensor, in_fixed_shapes: bool) -> Tensor:
        """Look up [n] rows of the whole table, and return [n, width].

        With `in_fixed_shapes`, all ranks ask for equally many, and none syncs with its device.
        """
        group, size = self.group, len(self.weight)
        if group.size() == 1:
            return F.embedding(rows, self.weight)
        if in_fixed_shapes:
            asked = gather_from_sequence_parallel_region(rows, group=group)
            found = F.embedding(asked % size, self.weight)
            found.masked_fill_((asked // size != group.rank())[:, None], 0)
            return all_to_all(group, found).view(group.size(), len(rows), -1).sum(dim=0)
        order, inverse, counts, _ = sort_keys(rows[:, None] // size, group.size())
        by_owner = Reordering(order, inverse, counts)
        sent, received = torch.stack([counts, all_to_all(group, counts)]).tolist()
        asked = all_to_all(group, rows[by_owner.order] % size, received, sent)
        return by_owner.undo(all_to_all(group, F.embedding(asked, self.weight), sent, received))

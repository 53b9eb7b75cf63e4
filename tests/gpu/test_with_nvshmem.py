"""Our 2-D all-to-all against torch's own. It runs last, as NVSHMEM may take its process down."""

import pytest
import torch.distributed._symmetric_memory as symmetric

from nemo_rl_moe.spec.layout import Layout
from tests.gpu import probes
from tests.support import simulated_cuda


@pytest.mark.timeout(40)
@pytest.mark.parametrize("align", [1, 4])
def test_rows_and_offsets_are_those_of_all_to_all_vdev_2d(rig, cuda, align):
    if simulated_cuda.is_active() or not symmetric.is_nvshmem_available():
        pytest.skip("needs NVSHMEM")
    ranks = min(rig.ranks, 2)
    splits = [each[: 3 * ranks] for each in ([2, 0, 1, 0, 2, 5], [3, 0, 1, 0, 1, 0])[:ranks]]
    answers = rig.policy(layout=Layout(ranks)).each(probes.nvshmem_and_ours, splits, align)
    rig.cluster.close()  # NVSHMEM cannot start twice in one process
    for answer in answers:
        if isinstance(answer, str):
            pytest.skip(f"NVSHMEM does not run here: {answer}")
        theirs, ours = answer
        assert ours == theirs

"""No process reads or hashes much more than its share of a checkpoint."""

from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.checkpoint import checksums
from nemo_rl_moe.checkpoint.boxes import BoxReader
from nemo_rl_moe.checkpoint.manifest import Checkpoint, Damaged
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.resume import on_ranks
from tests.support.runs import Run

WIDE = ["policy.hf_config_overrides.hidden_size=128", "checkpointing.save_period=9"]
_counting = []


def start_counting(_worker):
    hashed, loaded = [], []

    def digest(path, start=0, size=None, plain=checksums.digest):
        hashed.append(path.stat().st_size if size is None else size)
        return plain(path, start, size)

    def read(*arguments, plain=BoxReader.read):
        loaded.append((values := plain(*arguments)).nbytes)
        return values

    patches = [
        mock.patch.object(checksums, "digest", digest),
        mock.patch.object(BoxReader, "read", read),
    ]
    for patch in patches:
        patch.start()
    _counting.append((hashed, loaded, patches))


def stop_counting(_worker):
    hashed, loaded, patches = _counting.pop()
    for patch in patches:
        patch.stop()
    return sum(hashed), sum(loaded)


@pytest.fixture(scope="module")
def saved_by_one(rig, tmp_path_factory):
    return Run(rig, tmp_path_factory.mktemp("shares"), *WIDE, "grpo.max_num_steps=1").train()


@pytest.mark.parametrize(
    "layout", [Layout(4), Layout(4, ep=2), Layout(4, tp=2, pp=2, etp=2)], ids=str
)
def test_four_ranks_resume_on_a_quarter_each_and_the_driver_on_next_to_nothing(
    rig, saved_by_one, layout
):
    total = sum(
        path.stat().st_size for path in (saved_by_one.checkpoints / "step_1").rglob("*.safetensors")
    )
    rig.cluster.call_bare(start_counting, [()] * 4)
    start_counting(None)
    try:
        with mock.patch("nemo_rl_moe.trainer.loop.Loop.run", side_effect=lambda progress: progress):
            saved_by_one.train("grpo.max_num_steps=2", layout=layout)
    finally:
        by_driver, by_rank = stop_counting(None), rig.cluster.call_bare(stop_counting, [()] * 4)
    assert sum(by_driver) < 0.01 * total
    assert sum(hashed for hashed, _ in by_rank) >= total
    assert all(0.2 * total < amount < 0.3 * total for amounts in by_rank for amount in amounts), (
        by_rank
    )


@pytest.mark.parametrize("where", [0.0, 0.4, 0.999])
def test_a_flipped_bit_is_found_whichever_rank_has_it(rig, saved_by_one, where):
    path = saved_by_one.checkpoints / "step_1/rank_0.safetensors"
    whole = path.read_bytes()
    at = int(where * len(whole))
    path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    try:
        with pytest.raises(Damaged, match=r"rank_0\.safetensors does not match"):
            Checkpoint.verified(path.parent, on_ranks(lambda: rig.cluster, 4))
    finally:
        path.write_bytes(whole)


@given(st.lists(st.integers(0, 100), min_size=1, max_size=40), st.integers(1, 9))
def test_shares_hold_every_block_once_and_differ_by_a_block_at_most(sizes, count):
    blocks = [checksums.Block(Path(str(index)), 0, size, "") for index, size in enumerate(sizes)]
    shares = checksums.shares(blocks, count)
    assert [block for share in shares for block in share] == blocks
    assert (
        max(sum(block.size for block in share) for share in shares)
        <= sum(sizes) / count + max(sizes) + 1
    )

"""Which groups `windowed` and `ready_first` choose and drop, against NeMo RL's own samplers."""

import abc
import asyncio
import random
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from nemo_rl_moe.rollout.continuous import ContinuousEngine
from nemo_rl_moe.rollout.ready import ReadyBuffer, _Dispatched
from nemo_rl_moe.spec.asynchrony import OutOfOrder
from nemo_rl_moe.types import DataPosition
from tests.support.nemo_rl_source import definitions

WANTED, VERSION = 3, 5


class TheirBuffer:
    """The lists that NeMo RL's samplers read. A group is known by its number."""

    def __init__(self, groups):
        self.groups, self.removed = list(groups), []

    start_weight_list = property(lambda self: [version for _, version, _ in self.groups])
    ready_list = property(lambda self: [is_ready for _, _, is_ready in self.groups])
    meta_list = property(lambda self: [Mock() for _ in self.groups])

    async def remove(self, indices, remove_in_dp):
        self.removed = [self.groups[index][0] for index in indices]
        self.groups = [each for each in self.groups if each[0] not in self.removed]


def our_buffer(groups, rules):
    sampler = Mock(wanted=WANTED)
    sampler.collector.engine = Mock(ContinuousEngine)
    sampler.prompts.position, sampler.resting.after = DataPosition(), lambda rollout: rollout
    buffer = ReadyBuffer(sampler, VERSION, rules)
    for number, version, is_ready in groups:
        engine = Mock(futures=[Future()])
        buffer.held.append(each := _Dispatched(SimpleNamespace(index=number), version, engine))
        each.future = Future()
        if is_ready:
            each.future.set_result([number])
    return buffer


@pytest.mark.parametrize(
    ("drops_stale", "freshest_first"), [(False, False), (True, False), (True, True)]
)
def test_we_choose_and_drop_the_groups_that_nemo_rl_does(outside_data, drops_stale, freshest_first):
    names = ["BaseSampler", "WindowedSampler", "_GatedSampler", "ReadyFirstSampler"]
    nemo = definitions(outside_data, ["async_utils/staleness_sampler.py"], names, abc=abc)
    rng, filled = random.Random(0), 0
    for _ in range(40):
        age, versions = rng.randint(1, 3), sorted(rng.choices(range(VERSION + 1), k=12))
        groups = [(number, version, rng.random() < 0.7) for number, version in enumerate(versions)]
        buffer = TheirBuffer(groups)
        options = {"sample_freshest_first": freshest_first} if drops_stale else {}
        kind = nemo.WindowedSampler if drops_stale else nemo.ReadyFirstSampler
        theirs = kind(buffer, max_staleness_versions=age, **options)
        now = {"current_train_weight": VERSION}
        asyncio.run(theirs.evict(**now))
        evicted, buffer.removed = buffer.removed, []
        aborted = [
            number
            for number, version, _ in buffer.groups
            if theirs.should_abort_inflight(start_weight_version=version, **now)
        ]
        asyncio.run(theirs.select(**now, min_prompt_groups=WANTED, max_prompt_groups=WANTED))

        ours = our_buffer(groups, OutOfOrder(age, drops_stale, freshest_first, None, None))
        ours.settle(for_validation=False)
        rollout = ours._take(VERSION + 1)
        dropped = {each.prompt.index: each.engine.abort.called for each in ours.dropped}
        assert dropped == dict.fromkeys(evicted, False) | dict.fromkeys(aborted, True)
        assert list(rollout.groups if rollout else ()) == buffer.removed
        filled += bool(rollout)
    assert filled > 10

"""A worker's side of weight updates, whether it sends them, receives them or both."""

import contextlib
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch.distributed as dist

from nemo_rl_moe.mcore.groups import open_store
from nemo_rl_moe.transfer.buckets import Transport, as_sent, tensors_of, transform_of
from nemo_rl_moe.transfer.held import HeldParts
from nemo_rl_moe.transfer.links import EngineLink, GroupLink, Link, SparseLink
from nemo_rl_moe.transfer.schedule import Offer, Schedule, Want
from nemo_rl_moe.transfer.update import Sender, Update
from nemo_rl_moe.types import Rendezvous

if TYPE_CHECKING:
    from nemo_rl_moe.policy.worker import Worker


class WeightUpdates:
    """The driver collects every rank's `offer` or `want`, and each then `adopt`s its schedules."""

    def __init__(self, worker: "Worker") -> None:
        self.worker, self.spec, self.device = worker, worker.spec, worker.device
        self.tensors, self.transform = tensors_of(self.spec), transform_of(self.spec)
        self.link: EngineLink | None = None  # between the policy and a non-colocated engine
        self.updates: dict[bool, Update] = {}  # by whether they carry the base weights

    @cached_property
    def held(self) -> HeldParts:
        return HeldParts(self.worker.model, self.tensors)

    def offer(self) -> Offer:
        return self.held.offer(self.worker.rank_info.address)

    def want(self) -> Want:
        boxes = self.worker.engine.wanted(as_sent(self.tensors, self.transform))
        return Want(self.worker.rank_info.address, boxes)

    def connect(self, rendezvous: Rendezvous, rank: int, ranks: int) -> None:
        self.close()
        seconds = self.spec.settings["cluster"]["rank_timeout_seconds"]
        store = open_store(rendezvous, rank, ranks)
        is_sender = rank == self.worker.rank_info.rank  # the policy's ranks come first
        self.link = EngineLink(store, rank, ranks, self.device, seconds, is_sender)

    def adopt(self, schedules: Mapping[bool, Schedule], is_sparse: bool) -> None:
        """Follow new schedules. A sparse link starts afresh, so its next update is a whole one."""
        peers = GroupLink(dist.group.WORLD, self.device)
        sender = None if self.link and not self.link.is_sender else Sender(self.held, peers)
        rank = self.link.rank if self.link else self.worker.rank_info.rank
        for with_base, schedule in schedules.items():
            link: Link = self.link or peers
            if self.link and is_sparse:
                link = SparseLink(link, self.device)
            self.updates[with_base] = Update(
                schedule, self.tensors, self.transform, rank, link, sender
            )

    def run(self, with_base: bool) -> None:
        update = self.updates[with_base]
        with contextlib.ExitStack() as stack:
            transport = Transport(self.device)
            if not (self.link and update.sender):
                transport = stack.enter_context(self.worker.engine.updating())
            stack.enter_context(self.worker.memory.phase("transfer"))
            if update.sender:
                stack.enter_context(self.held.merging())
            update.run(transport)

    def close(self) -> None:
        if self.link:
            self.link.close()
        self.link = None

"""Weight updates between ranks that are threads, on random tensors, layouts and placements."""

import math
import random
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.tensors import mtp_shapes
from nemo_rl_moe.planner.hardware import GPUS
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.transfer.buckets import (
    TensorInfo,
    Transport,
    Unchanged,
    as_sent,
    bytes_of,
    index_of,
    pack,
    view,
)
from nemo_rl_moe.transfer.links import SparseLink
from nemo_rl_moe.transfer.schedule import Offer, Scheduler, Want
from nemo_rl_moe.transfer.update import Sender, Update
from nemo_rl_moe.vllm_server.reads import ReadRecorder
from tools.count_weight_update import count

CPU = torch.device("cpu")
SHAPES = st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=2).map(tuple), min_size=1)


@given(SHAPES, st.integers(1, 6000))
def test_packing_keeps_the_order_and_the_limit(shapes, limit):
    tensors = [TensorInfo(f"t{index}", shape, "bfloat16") for index, shape in enumerate(shapes)]
    buckets = pack(tensors, limit)
    assert [entry[:3] for bucket in buckets for entry in bucket] == tensors
    for bucket in buckets:
        assert len(bucket) == 1 or bucket[-1].stop <= limit
        assert all(a.stop <= b.start and b.start % 4 == 0 for a, b in pairwise(bucket))
        assert all(each.stop - each.start == 2 * math.prod(each.shape) for each in bucket)


class Int8:
    """A quantiser: each tensor travels as int8 values and one scale, which needs the whole."""

    def outputs(self, info):
        return [info._replace(dtype="int8"), TensorInfo(f"{info.name}_scale", (1,), "float32")]

    def apply(self, info, tensor):
        scale = tensor.float().abs().amax() / 127
        return [(tensor / scale).round().to(torch.int8), scale[None]]


class Wire:
    """A link between threads. Messages are matched in order, and arrive only at the wait."""

    def __init__(self, mail, rank, events):
        self.mail, self.rank, self.events, self.counts = mail, rank, events, Counter()

    def next_from(self, *pair):
        self.counts[pair] += 1
        return self.mail.setdefault((pair, self.counts[pair]), Future())

    def exchange(self, number, outgoing, incoming):
        self.events.append(("start", number, {peer: len(each) for peer, each in outgoing.items()}))
        for peer, message in outgoing.items():
            self.next_from(self.rank, peer).set_result(message.clone())
        awaited = [(self.next_from(peer, self.rank), each) for peer, each in incoming.items()]

        def wait():
            for future, message in awaited:
                assert future.result(20).shape == message.shape
                message.copy_(future.result())

        return wait


class Parts:
    def __init__(self, weights, offer):
        self.weights, self.offer = weights, offer

    def boxes(self, name):
        return [box for each, box in self.offer.parts if each == name]

    def read(self, name, box):
        assert (name, box) in self.offer.parts
        return self.weights[name][index_of(box)]


class Received(Transport):
    def __init__(self, events):
        super().__init__(CPU)
        self.events, self.tensors = events, {}

    def deliver(self, bucket):
        self.events.append(("deliver", bytes_of(bucket), {}))
        assert not self.tensors.keys() & {entry.name for entry in bucket}
        self.tensors |= {entry.name: view(self.buffer, entry).clone() for entry in bucket}


class Cluster:
    """The ranks of a policy and an engine, which run updates of `weights`."""

    def __init__(self, weights, offers, wants, colocated, limit, transform=None, sparse=False):
        self.weights, self.wants, self.transform = weights, wants, transform or Unchanged()
        self.tensors = [TensorInfo(name, tuple(t.shape), "bfloat16") for name, t in weights.items()]
        scheduler = Scheduler(self.tensors, self.transform, offers, wants, colocated)
        self.nodes, self.schedule = scheduler.nodes, scheduler.schedule(limit)
        gathering, sending, self.events, self.updates = {}, {}, defaultdict(list), []
        for rank in range(len(self.nodes)):
            link, sender = Wire(sending, rank, self.events[rank]), None
            if rank < len(offers):
                sender = Sender(Parts(weights, offers[rank]), Wire(gathering, rank, []))
            link = SparseLink(link, CPU) if sparse else link
            self.updates.append(
                Update(self.schedule, self.tensors, self.transform, rank, link, sender)
            )

    def update(self):
        """Check that each engine rank gets just its slices. Returns the bytes between ranks."""
        for events in self.events.values():
            events.clear()
        transports = [Received(events) for events in self.events.values()]
        with ThreadPoolExecutor(len(transports)) as pool:
            list(pool.map(Update.run, self.updates, transports))
        values = [t for i in self.tensors for t in self.transform.apply(i, self.weights[i.name])]
        sent = as_sent(self.tensors, self.transform)
        for want, transport in zip(self.wants, transports[-len(self.wants) :], strict=True):
            slices = zip(sent, values, want.boxes, strict=True)
            expected = {info.name: t[index_of(box)] for info, t, box in slices if box is not None}
            torch.testing.assert_close(transport.tensors, expected, rtol=0, atol=0)
        return sum(sum(sizes.values()) for each in self.events.values() for *_, sizes in each)


def cuts(draw, size):
    bounds = {0, size, *(draw.randint(0, size) for _ in range(draw.randint(0, 2)))}
    return [range(start, stop) for start, stop in pairwise(sorted(bounds))]


def random_cluster(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    names = [
        "embedding",
        *(f"model.layers.{n // 3}.{n}" for n in range(draw.randint(0, 9))),
        "head",
    ]
    shapes = [[draw.randint(1, 30) for _ in range(draw.randint(1, 3))] for _ in names]
    weights = {n: torch.randn(shape).bfloat16() for n, shape in zip(names, shapes, strict=True)}
    offers = [Offer(draw.choice("ab"), []) for _ in range(draw.randint(1, 4))]
    for name, tensor in weights.items():
        for box in product(*(cuts(draw, size) for size in tensor.shape)):
            for offer in draw.sample(offers, draw.randint(1, len(offers))):
                offer.parts.append((name, box))
    transform, colocated = draw.choice([Unchanged(), Int8()]), draw.random() < 0.5
    sent = as_sent(
        [TensorInfo(n, tuple(t.shape), "bfloat16") for n, t in weights.items()], transform
    )

    def boxes(shape):
        sliced = tuple(draw.choice(cuts(draw, size)) for size in shape)
        return draw.choice([sliced, sliced, sliced, None, (range(0),) * len(shape)])

    kinds = [tuple(boxes(info.shape) for info in sent) for _ in range(2)]
    nodes = [each.node for each in offers] if colocated else draw.choices("abc", k=3)
    wants = [Want(node, draw.choice(kinds)) for node in nodes]
    limit, sparse = draw.choice([1, 3000, 30_000, 10**6]), not colocated and draw.random() < 0.5
    return Cluster(weights, offers, wants, colocated, limit, transform, sparse), offers, limit


@pytest.mark.rotating(core=list("0123456789"))
@pytest.mark.parametrize("seed", range(40))
def test_each_rank_gets_its_slices_from_the_nearest_holder_within_the_buffer(seed):
    cluster, offers, limit = random_cluster(seed)
    for share in (0, 0.02, 1, 0):  # of the elements that change
        for tensor in cluster.weights.values():
            tensor[torch.rand(tensor.shape) < share] *= -0.5
        cluster.update()
    nodes, routes = cluster.nodes, cluster.schedule.routes
    for tensors in cluster.schedule.rounds:
        arriving = defaultdict(list)
        for index, route in tensors:
            name = cluster.tensors[index].name
            holders = [rank for rank, offer in enumerate(offers) if name in dict(offer.parts)]
            for source, target, _, size in routes[route].sends:
                assert source == target or target not in holders
                assert nodes[source] == nodes[target] or nodes[target] not in [
                    nodes[rank] for rank in holders
                ]
                arriving[target] += [size] * bool(size)
        assert all(len(sizes) < 2 or sum(sizes) <= limit / 2 for sizes in arriving.values())


def two_copies_to_two_ranks(**options):
    torch.manual_seed(0)
    weights = {f"model.layers.{n}.weight": torch.randn(100, 128).bfloat16() for n in range(4)}
    whole = range(100), range(128)
    offers = [Offer("a", [(name, whole) for name in weights])] * 2
    return Cluster(weights, offers, [Want("b", (whole,) * 4)] * 2, False, 60_000, **options)


def test_every_holder_sends_and_the_next_round_starts_before_a_bucket_is_loaded():
    cluster = two_copies_to_two_ranks()
    assert cluster.update() == 2 * 4 * 25_600
    for sender in (0, 1):
        assert sum(sum(sizes.values()) for *_, sizes in cluster.events[sender]) == 4 * 25_600
    kinds = [kind for kind, *_ in cluster.events[2]]
    assert kinds == ["start", *["start", "deliver"] * 3, "deliver"]


def test_a_sparse_link_carries_six_bytes_for_each_changed_element_and_never_more_than_all():
    cluster, sizes, whole = two_copies_to_two_ranks(sparse=True), 2 * 4 * 8, 2 * 4 * 25_600
    assert cluster.update() == whole + sizes
    assert cluster.update() == sizes
    cluster.weights["model.layers.2.weight"][7, :5] = -0.0
    assert cluster.update() == 2 * 5 * 6 + sizes
    cluster.weights["model.layers.2.weight"][7, :5] = 0.0  # an equal value, with other bits
    assert cluster.update() == 2 * 5 * 6 + sizes
    for tensor in cluster.weights.values():
        tensor.add_(1000)
    assert cluster.update() == whole + sizes


def test_parts_that_do_not_add_up_are_an_error():
    with pytest.raises(RuntimeError, match="hold 3 of the 4 elements of a"):
        offer, want = Offer("a", [("a", (range(3),))]), Want("a", (None,))
        Scheduler([TensorInfo("a", (4,), "float32")], Unchanged(), [offer], [want], True)


# A loader's way of reading a tensor of [6, 8], and the rows and columns that must then be sent
LOADERS = {
    "rows": (lambda t: t.narrow(0, 2, 3), (2, 5), (0, 8)),
    "columns": (lambda t: t[:, 4:6], (0, 6), (4, 6)),
    "stacked": (lambda t: t.unsqueeze(0).unbind()[0].t()[1:3], (0, 6), (1, 3)),
    "heads": (lambda t: t.view(3, 2, 8)[1], (2, 4), (0, 8)),
    "two-sections": (lambda t: torch.cat([t[1:2], t[4:5]]), (1, 5), (0, 8)),
    "converted-first": (lambda t: t.to(torch.float64)[:1], (0, 6), (0, 8)),
    "copied-first": (lambda t: t.t().contiguous()[:1], (0, 6), (0, 8)),
    "flat": (lambda t: t.flatten()[6:10], (0, 6), (0, 8)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LOADERS)
def test_the_recorded_slice_holds_all_that_a_loader_reads(name, mode):
    load, *bounds = LOADERS[name]
    tensors = list(zip("abc", torch.randn(3, 6, 8), strict=True))
    recorder, whole = ReadRecorder(), tensors[1][1]
    with mode(), recorder.watching(tensors):
        tensors[0][1].narrow(0, 1, 2)  # a view is no read
        loaded = load(whole).clone()
    box = tuple(range(*each) for each in bounds)
    assert recorder.boxes == {"b": box}
    blank = torch.full_like(whole, math.nan)
    blank[index_of(box)] = whole[index_of(box)]
    assert torch.equal(load(blank), loaded)


@pytest.mark.rotating(core=["grpo-qwen3-30ba3b-4n8g-async-1off-1"])
@pytest.mark.parametrize(
    ("recipe", "seconds"),
    [
        ("grpo-qwen3-30ba3b-4n8g-async-1off", 1),
        ("grpo-qwen3-30ba3b-4n8g-vllm", 1),
        pytest.param("grpo-deepseek-v3-64n8g-async-1off", 3, marks=pytest.mark.slow),
    ],
)
def test_the_bytes_on_the_busiest_link_imply_a_short_update(recipe, seconds):
    found = count(ResolvedConfig.of(read_recipe(recipe)), GPUS["h100"])
    in_rounds = found["seconds_if_each_round_waits_for_its_busiest_link"]
    assert 0 < found["seconds_of_the_busiest_link"] <= in_rounds <= seconds


def test_the_count_includes_a_drafters_layer():
    vllm = ["policy.model_name=random:deepseek_v3", "policy.generation.backend=vllm"]
    vllm += ["policy.hf_config_overrides.qk_nope_head_dim=24"]
    drafts = "policy.generation.vllm_kwargs.speculative_config={method: mtp}"
    drafts = [drafts, "policy.generation.vllm_kwargs.speculative_config.num_speculative_tokens=1"]
    plain, drafting = (ResolvedConfig.of(read_recipe("quickstart", vllm + d)) for d in ([], drafts))
    more = count(drafting, GPUS["h100"])["weights_gb"] - count(plain, GPUS["h100"])["weights_gb"]
    shapes = mtp_shapes(plain.model, plain.fields, 1)
    assert more * 1e9 == pytest.approx(4 * sum(map(math.prod, shapes.values())))


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("quickstart-sft", [], "sends it none"),
        (
            "grpo-qwen3-30ba3b-4n8g-vllm",
            ["policy.generation.vllm_cfg.tensor_parallel_size=5"],
            "= 5",
        ),
    ],
)
def test_the_count_refuses_a_recipe_that_makes_no_update(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        count(ResolvedConfig.of(read_recipe(recipe, overrides)), GPUS["h100"])

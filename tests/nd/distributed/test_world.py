"""A World needs only `exchange`. Here threads stand for the ranks."""

import concurrent.futures
import threading

import numpy as np
import pytest

import opreg as mx
from nd.distributed.routing import Route
from nd.distributed.world import World


class ThreadWorld(World):
    def __init__(self, rank, boxes, barrier):
        super().__init__(rank, len(boxes))
        self.boxes, self.barrier = boxes, barrier

    def exchange(self, rows, sent, received):
        self.boxes[self.rank] = np.split(rows, sent.cumsum()[:-1])
        self.barrier.wait()
        arrived = [box[self.rank].copy() for box in self.boxes]
        self.barrier.wait()
        assert list(map(len, arrived)) == received.tolist()
        return np.concatenate(arrived)


def on_three_ranks(work):
    boxes, barrier = [None] * 3, threading.Barrier(3, timeout=20)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        return list(pool.map(work, [ThreadWorld(rank, boxes, barrier) for rank in range(3)]))


@pytest.mark.parametrize("length", [0, 2, 7])
def test_sums_and_broadcasts_follow_from_the_exchange(length):
    def work(world):
        total, first = (np.arange(length, dtype="int32") + world.rank for _ in range(2))
        world.add_up(total)
        world.broadcast(first)
        return total.tolist(), first.tolist(), world.share({"rank": world.rank})

    shared = [{"rank": rank} for rank in range(3)]
    expected = [3 * at + 3 for at in range(length)], list(range(length)), shared
    assert on_three_ranks(work) == [expected] * 3


def test_rows_reach_their_owners_and_come_back():
    def work(world):
        ids = np.array([5, 0, 7, 3])[: 2 * world.rank]
        route = Route(world, ids)
        return sorted(route.ids), route.from_owners(10 * route.ids).tolist()

    assert on_three_ranks(work) == [([0, 0, 3], []), ([7], [50, 0]), ([5, 5], [50, 0, 70, 30])]


def test_every_rank_learns_of_a_disagreement():
    def work(world):
        with pytest.raises(mx.OpregError) as caught, world.agreed("step") as facts:
            facts.append(f"lr={world.rank // 2}")
        return str(caught.value)

    message = "step: the ranks disagree: rank 0 has lr=0, but rank 2 has lr=1"
    assert on_three_ranks(work) == [message] * 3

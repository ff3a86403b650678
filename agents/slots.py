"""A fixed number of slots, shared so that no one taker can keep the others out."""

import asyncio
import math
from collections import Counter, OrderedDict

HELD_PER_SPARE = 9
"""A taker leaves one slot free for each nine that it holds, so alone it fills nine tenths."""


class Slot:
    """One request for a slot. `granted` is done once it has one."""

    __slots__ = ("_slots", "granted", "taker")

    def __init__(self, slots: "Slots", taker: str) -> None:
        self._slots, self.taker = slots, taker
        self.granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def release(self) -> None:
        """Give the slot back, or leave the queue. A second release does nothing."""
        self._slots.release(self)


class Slots:
    """A free slot goes to the taker that holds fewest, and there to its oldest request.

    Turns alone would be no help once one taker has filled every slot with work that hangs. So each
    leaves some slots free for the others, unless `one_taker` says that there are none.
    """

    def __init__(self, size: int, *, one_taker: bool = False) -> None:
        self._size, self._one_taker = size, one_taker
        self._holders: set[Slot] = set()
        self.held: Counter[str] = Counter()
        self._queues: OrderedDict[str, OrderedDict[Slot, None]] = OrderedDict()

    def request(self, taker: str) -> Slot:
        slot = Slot(self, taker)
        self._queues.setdefault(taker, OrderedDict())[slot] = None
        self._grant()
        return slot

    def release(self, slot: Slot) -> None:
        if slot in self._holders:
            self._holders.remove(slot)
            self.held[slot.taker] -= 1
            if not self.held[slot.taker]:
                del self.held[slot.taker]
            self._grant()
        elif slot in self._queues.get(slot.taker, ()):
            self._leave_queue(slot)

    def _grant(self) -> None:
        while self._queues and (free := self._size - len(self._holders)):
            taker = self._next_taker()
            if not self._one_taker and free <= math.ceil(self.held[taker] / HELD_PER_SPARE):
                return
            slot = next(iter(self._queues[taker]))
            self._queues.move_to_end(taker)
            self._leave_queue(slot)
            if not slot.granted.cancelled():
                self._holders.add(slot)
                self.held[taker] += 1
                slot.granted.set_result(None)

    def _next_taker(self) -> str:
        for taker in self._queues:
            if not self.held[taker]:  # this keeps the search short, however many takers wait
                return taker
        return min(self._queues, key=self.held.__getitem__)

    def _leave_queue(self, slot: Slot) -> None:
        queue = self._queues[slot.taker]
        del queue[slot]
        if not queue:
            del self._queues[slot.taker]

"""Which thread is traced. There is one tape, so threads take turns, and a learner comes first."""

import threading
import weakref

TURN_UPDATES = 8
"""A learner hands on to a new one after so many updates, or loses its turn if it sits them out."""
_MOST_LEARNERS = 16


class Turns:
    """Gives the tracer to a thread that learns. While none does, any thread may take it."""

    def __init__(self) -> None:
        self._holder: threading.Thread | None = None
        self._has_learned = self._has_gradients = False
        self._updates = self._latest_update = self._learners = 0
        self._known: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._actors: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._queue: list[threading.Thread] = []
        """Learners that have not had a turn yet."""

    @property
    def is_mine(self) -> bool:
        holder = self._holder
        return holder is None or holder is threading.current_thread() or not holder.is_alive()

    @property
    def is_settled(self) -> bool:
        """Whether the main thread learns, as it mostly does, so no other need be looked out for."""
        return self._has_learned and self._holder is threading.main_thread()

    def see_acting(self) -> None:
        if not self.is_settled:
            self._actors.add(threading.current_thread())

    def see_forward(self, has_gradients: bool) -> bool:
        """Returns whether this thread takes the turn, since it may be starting its first update."""
        me, holder = threading.current_thread(), self._holder
        if me in self._actors:
            return False
        is_main = holder is threading.main_thread()
        gives_way = (has_gradients or is_main) and not self._has_gradients
        gives_way |= holder in self._actors or (has_gradients and is_main)
        if takes := me is not holder and (self.is_mine or (gives_way and not self._has_learned)):
            self._give(me)
        self._has_gradients |= has_gradients and me is self._holder
        return takes

    def see_backward(self, update: int) -> bool:
        """Returns whether this is a further learner, for which the trace should go on longer."""
        me = threading.current_thread()
        is_idle = update - self._latest_update > TURN_UPDATES * (1 + len(self._queue))
        if me is not self._holder and (self.is_mine or is_idle or not self._has_learned):
            self._give(me)
        if me is self._holder:
            self._has_learned, self._latest_update = True, update
            self._updates += 1
        is_new = me not in self._known and self._learners < _MOST_LEARNERS
        if is_new:
            self._known.add(me)
            self._learners += 1
            self._queue += [me] * (me is not self._holder)
        return bool(self._queue) or (self._updates == 1 and self._learners > 1 and is_new)

    def see_step(self) -> bool:
        """Call it between two updates. Returns whether the turn has gone to another thread."""
        is_over = self._holder is threading.current_thread() and self._updates >= TURN_UPDATES
        self._queue = [thread for thread in self._queue if thread.is_alive()]
        if hands_on := is_over and bool(self._queue):
            self._give(self._queue[0])
            self._has_learned = True
        return hands_on

    def _give(self, thread: threading.Thread) -> None:
        self._holder, self._updates = thread, 0
        self._has_learned = self._has_gradients = False
        self._queue = [other for other in self._queue if other is not thread]

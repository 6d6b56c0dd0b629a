"""A stack counts only if its thread stood still while it was read."""

import sys
import threading
from contextlib import nullcontext

import pytest

from workbench.timing.profile.inside.sampler import Sampler
from workbench.timing.profile.inside.stacks import Stacks
from workbench.timing.profile.inside.track import Track


@pytest.mark.parametrize("moves", [False, True])
def test_a_stack_that_changed_while_it_was_read_is_dropped(moves):
    gates = {name: threading.Lock() for name in ("first", "second")}

    def wait_at(name):
        gates[name].acquire()

    def reach(name):
        while sys._current_frames()[thread.ident].f_locals.get("name") != name:
            thread.join(0.001)

    class Interrupted(Stacks):
        def number(self, frame):
            if moves:
                gates["first"].release()
                reach("second")
            return super().number(frame)

    for gate in gates.values():
        gate.acquire()
    thread = threading.Thread(target=lambda: (wait_at("first"), wait_at("second")), daemon=True)
    thread.start()
    reach("first")
    track = Track(stacks := Interrupted(), lambda *_: None)
    Sampler({thread.ident: track}, stacks, lambda *_: None, nullcontext())._sample(0.01)
    for gate in gates.values():
        gate.release()
    thread.join()
    assert len(track.sampled) == (not moves)

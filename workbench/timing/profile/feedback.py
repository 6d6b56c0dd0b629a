"""Finds a simulator that has no step to hook: it turns a network's output into its next input."""

from itertools import takewhile

from workbench.reporting.profiled import ENVIRONMENT, POLICY
from workbench.timing.profile.flow import feeds
from workbench.timing.profile.source import Statement, overlap


def closed_loop(
    loop: Statement, networks: set[Statement], updates: set[Statement]
) -> dict[Statement, str]:
    """Gives phases to the statements that lead from the loop's first forward pass back to it.

    Beneath the statements `networks` a network or a distribution ran. The way back is the policy's
    up to the first statement that has a state of its own, and from there the environment's.
    """
    turn = [each for each in loop.walk() if not each.blocks]
    known = networks | updates
    before = list(takewhile(lambda each: each not in known, turn))
    if turn == before or (forward := turn[len(before)]) in updates or forward.loop is not loop:
        return {}
    after = turn[len(before) + 1 :]
    acting = list(takewhile(lambda each: each not in updates, after))
    wanted = set(forward.reads)
    for each in reversed(before):
        feeds(each, wanted)
    way_back = [
        each
        for each in reversed(after)
        if each not in known and (each in acting or each.binds)
        if feeds(each, wanted, also_hands_over=True)
    ][::-1]
    outputs = set(forward.binds)
    for each in acting:
        if overlap(each.reads, outputs):
            outputs |= each.binds
    if not any(each in acting and overlap(each.reads, outputs) for each in way_back):
        return {}
    state = {name for each in way_back for name in each.changes}
    phases, phase = {}, POLICY
    for each in turn[: turn.index(way_back[-1]) + 1]:
        if each in way_back:
            if each is way_back[-1] or overlap(each.reads, state):
                phase = ENVIRONMENT
            phases[each] = phase
        state -= each.binds  # Whoever reads it now gets this turn's value.
    simulator = [each for each in way_back if phases[each] == ENVIRONMENT]
    results = {name for each in simulator for name in each.changes}
    for each in takewhile(lambda s: s not in known, after[after.index(simulator[0]) :]):
        if each.binds - each.reads and overlap(each.reads, results):  # A reward, or an end flag.
            phases[each] = ENVIRONMENT
            results |= each.binds
    return phases

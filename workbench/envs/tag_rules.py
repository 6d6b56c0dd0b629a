"""The options of both games of Tag, which their presets inherit as settings."""

import math
from typing import Any

import param

from workbench.core.settings import Rules

MAX_AGENTS = 100_000


def _amount(default: float, label: str, doc: str, least: float = -1e30) -> Any:
    return param.Number(default, bounds=(least, 1e30), label=label, doc=doc)


class TagRules(Rules):
    taggers = param.Integer(4, bounds=(1, MAX_AGENTS), label="Taggers", doc="In each copy.")
    episode_steps = param.Integer(
        100, bounds=(1, 10**6), label="Episode steps", doc="T: when a game ends at the latest."
    )
    tag_reward = _amount(10.0, "Tag reward", "R: what a catch pays a tagger.")
    tag_penalty = _amount(5.0, "Tag penalty", "P: what a catch costs the runner.")


class GridRules(TagRules):
    size = param.Integer(
        20, bounds=(1, 30_000), label="Board size", doc="L: coordinates run from 0 to this."
    )
    wall_penalty = _amount(0.1, "Wall penalty", "W: what walking into a wall costs.")
    step_cost = _amount(0.01, "Step cost", "c: taggers pay it each step, and the runner gains it.")
    full_view = param.Boolean(
        True, label="Full view", doc="Each sees every agent, or else itself and one opponent."
    )


class ContinuousRules(TagRules):
    taggers = param.Integer(10)
    runners = param.Integer(100, bounds=(1, MAX_AGENTS), label="Runners", doc="In each copy.")
    episode_steps = param.Integer(500)
    tag_penalty = param.Number(10.0)
    size = _amount(20.0, "Field size", "L: the side of the square.", least=1e-6)
    reach = param.Number(
        0.02, bounds=(0, 2), label="Reach", doc="δ: a catch is nearer than this share of the size."
    )
    neighbours = param.Integer(
        10,
        bounds=(0, 64),
        label="Neighbours seen",
        doc="k: the nearest active ones. 0 is all agents.",
    )
    levels = param.Integer(
        20, bounds=(2, 1000), label="Action levels", doc="n: in each head, beside doing nothing."
    )
    max_push = _amount(0.1, "Largest push", "The limit of a change of acceleration.", least=0)
    max_turn = param.Number(
        2.356, bounds=(0, 2 * math.pi), label="Largest turn", doc="In radians, either way."
    )
    top_speed = _amount(1.0, "Top speed", "Distance per step, before skill.", least=1e-6)
    tagger_skill = _amount(1.0, "Tagger skill", "Multiplies their top speed.", least=0)
    runner_skill = _amount(1.0, "Runner skill", "Multiplies their top speed.", least=0)
    tagger_step_reward = _amount(0.0, "Tagger step reward", "Paid at every step.")
    runner_step_reward = _amount(0.0, "Runner step reward", "Paid at every step while active.")
    edge_reward = _amount(0.0, "Edge reward", "Paid for running into the edge.")
    remove_caught = param.Boolean(
        True, label="Remove caught runners", doc="Or else they can be caught again."
    )
    layout = param.Integer(
        0, bounds=(0, 2**32 - 1), label="Layout", doc="Seeds the roles and the starting places."
    )

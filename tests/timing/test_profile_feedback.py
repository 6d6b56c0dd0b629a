"""Which statements are a simulator that has no step. Each line's comment has the right answer."""

import pytest

from workbench.timing.profile.feedback import closed_loop
from workbench.timing.profile.source import function_at

LOOPS = {
    "written out": """
for t in range(n):
    obs = stack([position, speed])
    with no_grad():
        mean = net(obs)  # NETWORK
    action = mean + noise()  # policy
    actions.append(action)
    for _ in range(substeps):
        speed = speed + action  # environment
        position += speed  # environment
    reward = -abs(position)  # environment
    total += reward
    rewards[t] = reward
""",
    "methods of any name, and an update at every step": """
while True:
    values = q(obs)  # NETWORK
    action = values.argmax().item()  # policy
    game.press(action)  # environment
    after = game.screen()  # environment
    replay.add(obs, action, after)
    loss = error(q, replay.sample())  # NETWORK
    loss.backward()  # UPDATE
    obs = after  # environment
""",
    "a function of the action alone": """
for t in range(n):
    action = agent.act(obs)  # NETWORK
    obs, reward = advance(action)  # environment
""",
    "a dataset with priorities": """
for t in range(n):
    rows = replay.sample()
    errors = q(rows)  # NETWORK
    errors.mean().backward()  # UPDATE
    replay.prioritise(errors)
""",
    "a dataset that is read ahead": """
while rows:
    loss = net(rows)  # NETWORK
    rows = next(loader)
    loss.backward()  # UPDATE
""",
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_simulator_leads_from_the_networks_output_to_its_input(name, tmp_path):
    (path := tmp_path / "loop.py").write_text(LOOPS[name])
    module, lines = function_at(str(path), 1), enumerate(LOOPS[name].splitlines(), 1)
    marks = {module.at(at): line.partition("# ")[2] for at, line in lines if "#" in line}
    networks, updates = ({s for s in marks if marks[s] == mark} for mark in ("NETWORK", "UPDATE"))
    found = closed_loop(module.children[0], networks, updates)
    assert found == {each: mark for each, mark in marks.items() if mark.islower()}

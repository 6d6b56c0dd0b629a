"""Which statements of a loop are policy or update. Each line's comment has the right answer."""

import pytest

from workbench.timing.profile.flow import Flow, Seen
from workbench.timing.profile.source import function_at

PHASES = {"policy": "policy", "update": "update", "UPDATE": "update", "LEARNS": "update"}
LOOPS = {
    "advantages in a block of their own": """
for iteration in range(n):
    lr = schedule(iteration)
    for t in range(steps):
        seen[t] = obs
        with no_grad():
            action, value = agent(obs)  # policy
        values[t] = value
        obs, reward, done = env.step(action.numpy())  # STEP
        rewards[t] = reward
    with no_grad():
        gains = zeros_like(rewards)  # update
        for t in reversed(range(steps)):
            gains[t] = rewards[t] - values[t]  # update
    report(rewards)
    for epoch in range(epochs):
        loss = (agent(seen) * gains).mean()  # update
        loss.backward()  # UPDATE
    save(agent)
""",
    "a replay buffer": """
for t in range(n):
    if done:
        obs = env.reset()  # RESET
    log(t)
    epsilon = schedule(t)  # policy
    action = pick(q(obs), epsilon)  # policy
    env.render()
    after, reward, done = env.step(action)  # STEP
    replay.add(obs, action, reward)
    obs = after
    if t % 4 == 0:
        rows = replay.sample()  # update
        loss(q, rows).backward()  # UPDATE
        optimiser.step()  # UPDATE
        save(q)
""",
    "an update that is written out": """
while True:
    rewards = play(env, policy)  # ROLLOUT
    print(sum(rewards))
    returns = []  # update
    for reward in rewards:
        returns.insert(0, reward)  # update
    optimiser.zero_grad()  # update
    objective(returns).backward()  # UPDATE
    clip(policy)  # update
    optimiser.step()  # UPDATE
    save(policy)
""",
    "a table, whose action is chosen in the turn before": """
while True:
    after, reward, done = env.step(action)  # STEP
    total += reward
    chosen = choose(table, after)  # policy
    table[state, action] += rate * (reward - table[state, action])  # update
    rate *= 0.99
    action = chosen  # policy
    log(total, table)
""",
    "a branch in a branch, and a call that also acts": """
for t in range(n):
    action = agent.observe(obs)  # CALLS
    obs = env.step(action)  # STEP
    if t > start:
        if t % 4 == 0:
            learn(agent)  # LEARNS
            log(t)
""",
    "a dataset": """
if __name__ == "__main__":
    for epoch in range(n):
        for rows in loader:
            loss = model(rows)  # update
            loss.backward()  # UPDATE
            log(loss)
        save(model)
""",
}


@pytest.mark.parametrize("name", LOOPS)
def test_each_statement_gets_its_phase(name, tmp_path):
    (file := tmp_path / "loop.py").write_text(LOOPS[name])
    module, seen, expected = function_at(str(file), 1), Seen(), {}
    hooks = {
        "STEP": (seen.steps, seen.single_steps, seen.direct),
        "ROLLOUT": (seen.steps,),
        "CALLS": (seen.updates,),
        "LEARNS": (seen.updates,),
        "RESET": (seen.resets,),
        "UPDATE": (seen.updates, seen.direct),
    }
    for number, line in enumerate(LOOPS[name].splitlines(), 1):
        mark = line.partition("# ")[2]
        for statements in hooks.get(mark, ()):
            statements.add(module.at(number))
        if line and not line.endswith(":"):
            expected[number] = PHASES.get(mark)
    flow = Flow(module, seen, is_in_cycle=False, learns=bool(seen.updates))
    found = {number: flow.phase_of(module.at(number)) for number in expected}
    assert found == expected


def test_a_file_that_cannot_be_read_has_no_statements(tmp_path):
    (broken := tmp_path / "broken.py").write_text("for (")
    for file in (broken, tmp_path / "gone.py"):
        assert function_at(str(file), 3).children == []

import numpy as np
import pytest
import torch

import workbench

ROWS = np.array([[0.2, 0.5, 0.3], [0.6, 0, 0.4]])


def record(probs, steps=3000, uniform=None):
    shape = (steps, *probs.shape[-3:-1], 1)
    uniform = np.random.default_rng(0).random(shape) if uniform is None else uniform
    return (probs.cumsum(-1) > uniform).argmax(-1)


def first_code(tmp_path, **arrays):
    np.savez(tmp_path / "draws.npz", **arrays)
    return workbench.audit(tmp_path / "draws.npz").findings[0].code


def test_fixed_probabilities(tmp_path):
    probs = np.tile(ROWS, (16, 4, 1))
    good = record(probs)
    assert first_code(tmp_path, actions=good, probs=probs) == "audit.power"
    assert workbench.audit(tmp_path / "draws.npz").verdict == "pass"
    shifted, impossible = good.copy(), good.copy()
    shifted[5:, 3, 2], impossible[70, 2, 1] = good[:-5, 0, 0], 1
    cases = {
        "stream.duplicate": np.repeat(good[:, :1], 16, 1),
        "stream.shifted": shifted,
        "stream.frozen": np.repeat(good[:1], 3000, 0),
        "sampler.out-of-range": good + 1,
        "sampler.impossible-action": impossible,
        "sampler.bias": record(probs**0.9 / (probs**0.9).sum(-1, keepdims=True)),
    }
    assert [first_code(tmp_path, actions=x, probs=probs) for x in cases.values()] == list(cases)


def test_changing_probabilities(tmp_path):
    logits = np.random.default_rng(1).normal(size=(2000, 8, 8, 5))
    probs, warm = (torch.tensor(logits / t).softmax(-1).numpy() for t in (1, 1.2))
    actions = record(probs, 2000)
    right = np.log(np.take_along_axis(probs, actions[..., None], -1))
    assert first_code(tmp_path, actions=actions, logits=logits, log_probs=right) == "audit.power"
    assert first_code(tmp_path, actions=actions, probs=probs, logprobs=-right) == "sampler.log-prob"
    assert first_code(tmp_path, actions=record(warm, 2000), probs=probs) == "sampler.bias"
    assert first_code(tmp_path, actions=actions[1:], probs=probs[:-1]) == "sampler.bias"
    shared = record(probs, 2000, np.random.default_rng(2).random((2000, 1, 8, 1)))
    assert first_code(tmp_path, actions=shared, probs=probs) == "stream.correlated"


def test_every_format_gives_the_same_report(tmp_path):
    probs = np.tile(ROWS, (2, 1, 1))
    actions = record(probs[..., ::-1], 300)
    np.savez_compressed(tmp_path / "a.npz", Actions=actions, probs=probs)
    torch.save({"actions": torch.tensor(actions), "probs": torch.tensor(probs)}, tmp_path / "b.dat")
    lines = [
        ",".join(map(str, [*at, actions[at], *probs[at[1:]]])) for at in np.ndindex(actions.shape)
    ]
    text = "\n".join(["step,env,agent,action,p0,p1,p2", *lines[::-1]])
    (tmp_path / "c.csv").write_text(text)
    european = "My draws\n\n" + text.upper().replace(",", ";").replace(".", ",") + "\n;;\n"
    (tmp_path / "d.csv").write_text(european, "utf-16", newline="\r\n")
    first, *others = (workbench.audit(path).findings for path in sorted(tmp_path.glob("?.*")))
    assert first[0].code == "sampler.bias"
    assert others == [first] * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": np.zeros(3)}, r"expected arrays 'actions' .* it has \['x'\]"),
        ({"actions": np.zeros((9, 2, 5)), "probs": np.ones((5, 2, 3))}, r"actions is \[9, 2, 5\]"),
        ({"actions": np.zeros(9), "probs": np.array([1, np.nan])}, "not finite"),
        ({"actions": np.array([{}]), "probs": np.ones(2)}, "actions must hold numbers"),
        ("", "it is empty"),
        ("a,b", "expected an .npz"),
        ("action,p0,p2\n0,1,0", "none missing"),
        ("action,p0,p1\n0,.5,.5\n#N/A,.5,.5", "line 3 lacks a number"),
        ("env,action,p0\n0,0,1\n0,0,1\n1,0,1", "same number of draws"),
    ],
)
def test_a_wrong_file_names_the_cause(tmp_path, content, message):
    path = tmp_path / "draws.npz"
    path.write_text(content) if isinstance(content, str) else np.savez(path, **content)
    with pytest.raises(workbench.WorkbenchError, match=message):
        workbench.audit(path)


def test_pickled_code_is_refused(tmp_path):
    torch.save({"actions": print}, tmp_path / "draws.pt")
    with pytest.raises(
        workbench.WorkbenchError, match=r"actions must hold numbers, but is .*print"
    ):
        workbench.audit(tmp_path / "draws.pt")

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.support import SEEDED
from workbench.core.errors import InputError
from workbench.formats.probability_table import read_probability_table
from workbench.samplers.settings import DEFAULT_TABLE, TARGET_PRESETS

TABLE = [[[0.2, 0.8], [0.5, 0.5]], [[1.0, 0.0], [0.25, 0.75]]]


def test_the_default_table_and_the_presets():
    table = read_probability_table(DEFAULT_TABLE)
    assert table.shape == (2, 5, 3)
    assert table[0, 0].tolist() == [0.333] * 3
    assert table[1, 4].tolist() == [0.5, 0, 0.5]
    assert all(read_probability_table(p["table"]).size for p in TARGET_PRESETS.values())


@pytest.mark.parametrize(
    "text",
    [
        "(.2,.8) (.5,.5) / (1,0) (.25,.75)",
        "(1/5, 4/5) (1/2, 1/2)\n\n(1, 0) (1/4, 3/4)",
        "(0,2; 0,8) (0,5; 0,5) / (1; 0) (0,25; 0,75)",
        json.dumps(TABLE, indent=2),
        f"probs = torch.tensor({TABLE}, dtype=torch.float32)  # from my script",
        str(np.array(TABLE)),
        repr(np.array(TABLE, dtype=np.float32)),
        str(torch.tensor(TABLE, requires_grad=True) * 1),
        "```csv\n0.2,0.8\n# two agents each\n0.5,0.5\n\n1,0\n0.25,0.75\n```",
        "0.2,0.8\n0.5,0.5\n\n1,0\n0.25,0.75\n",
        "0.2 0.8\n0.5 0.5\n/\n1 0\n2.5e-1 7.5E-1",
        "\ufeff0,2;0,8\r\n0,5;0,5\r\n;\r\n1;0\r\n0,25;0,75\r\n",
        "0,2\t0,8\n0,5\t0,5\n\n1\t0\n0,25\t0,75",
        "0,2 0,8\n0,5 0,5\n\n1 0\n0,25 0,75",
        "20%\t80 %\n50%\t50%\n\n100%\t0%\n25%\t75%",
        '"0,2","0,8"\n"0,5","0,5"\n\n"1","0"\n"0,25","0,75"',
        "Policy at step 300\n\nleft,right\n0.2,0.8\n0.5,0.5\n\n1,0\n0.25,0.75",
        "Env,Agent,p0,p1\n0,0,.2,.8\n\n0,1,.5,.5\n1,0,1,0\n1,1,.25,.75",
        "Env ID,Agent ID,p0,p1,Total\n0,0,.2,.8,1\n0,1,.5,.5,1\n1,0,1,0,1\n1,1,.25,.75,1",
        "Env\tAgent\tl\tr\n0\t0\t.2\t.8\n\t1\t.5\t.5\n1\t0\t1\t0\n\t1\t.25\t.75",
        "AgentID,env,l,r\n0,A,.2,.8\n0,B,1,0\n1,A,.5,.5\n1,B,.25,.75\nTotal,,1.95,2.05",
        "Env;Role;Action;\n;;l;r\nA;tagger;20%;80%\n;runner;50%;50%\nB;tagger;1;0\n;runner;1/4;3/4",
        "env,0,1,Row sum\n0,.2,.8,1\n0,.5,.5,1\n1,1,0,1\n1,.25,.75,1",
        "Env  Agent ID  l  r\n0 0 .2 .8\n0 1 .5 .5\n1 0 1 0\n1 1 .25 .75",
        "| Env | l | r |\n|---|---|---|\n| 0 | .2 | .8 |\n| | .5 | .5 |\n|1|1|0|\n||.25|.75|",
        "My policy at step 300\n.2 .8\n.5 .5\n\n1 0\n.25 .75",
        "env,l,r,Notes\n-,(%),(%),\n0,20%,80%,checked\n0,.5,.5,\n1,1,0,\n1,.25,.75,",
        "Agent 1,Agent 2\n.2,.8\n.5,.5\n\n1,0\n.25,.75",
    ],
)
def test_the_same_table_however_it_is_written(text):
    np.testing.assert_allclose(read_probability_table(text), TABLE)


@pytest.mark.parametrize(
    "text",
    ["0,1,2\n.2,.3,.5\n1,0,0", ",0,1,2\n0,.2,.3,.5\n1,1,0,0", "  0 1 2\n0 .2 .3 .5\n1 1 0 0"],
)
def test_the_numbers_that_pandas_adds_are_not_probabilities(text):
    assert read_probability_table(text).tolist() == [[[0.2, 0.3, 0.5], [1, 0, 0]]]
    assert read_probability_table("0,1\n.5,.5").tolist() == [[[0, 1], [0.5, 0.5]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "no numbers"),
        ("(.5,.5) (1,0,0)", "agent 1 has 3 probabilities, but the first row has 2"),
        ("(.5,.5) (1,0) / (1,0)", "Environment 1 has 1 agents"),
        ("(.5,.5) (.5,-.5)", "Environment 0, agent 1 gives action 1 the probability -0.5"),
        ("(nan, 1)", "gives action 0 the probability nan"),
        ("(.5, inf)", "gives action 1 the probability inf"),
        ("1e999 1", "the probability inf"),
        ("(1,0) / (0,0)", "Environment 1, agent 0 gives every action probability 0"),
        ("(.5, half)", "'half' is not a number"),
        ("O.5, .5\n.5, .5", "In line 1, 'O.5' is not a number"),
        ("x, 1\n1, 1", "In line 1, 'x' is not a number"),
        (".5,,.5", "a cell is empty"),
        ("a,b,c\n.5,.2,\n.1,.2,", "the cell under 'c' is empty"),
        ("a,b\n#DIV/0!,.5\n.5,.5", "'#DIV/0!' is not a number"),
        (".5 .5\n\n1 0\n0 1", "a blank line starts a new environment"),
        ("l,r,Total\n.2,.3,1", "'Total' is 1, but the actions sum to 0.5"),
        ("l,r,Gesamt\n.2,.8,1\n.5,.5,1", "'Gesamt' is ambiguous"),
        ("Worker,l,r\n0,.2,.8\n1,.5,.5", "'Worker' is ambiguous"),
        ("Agent ID l r\n0 .2 .8\n1 .5 .5", "has 4 headings for rows of 3 cells"),
        ("(.5,.5) (1,0", "opens 2 brackets and closes 1"),
        ("(.5,.5) .3 .7", "'.3' stands outside"),
        ("[[0.1, ..., 0.2]]", "printed with '...'"),
        ("1 " * 1_000_001, "longer than 2,000,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_table_says_where(text, message):
    with pytest.raises(InputError, match=message):
        read_probability_table(text)


@SEEDED
@given(arrays(np.float64, array_shapes(min_dims=3, max_dims=3), elements=st.floats(1e-30, 1e30)))
def test_any_nested_list_comes_back(table):
    assert np.array_equal(read_probability_table(str(table.tolist())), table)


@SEEDED
@given(st.text('0123456789.,;/()[]%e-\t\n "xn\0²', max_size=30))
def test_any_text_gives_a_table_or_a_message(text):
    try:
        table = read_probability_table(text)
    except InputError:
        return
    assert table.ndim == 3
    assert (table >= 0).all()
    assert (table.max(-1) > 0).all()

"""The lines that the profiler gives to stacks."""

import dis
from types import SimpleNamespace

from workbench.timing.profile.inside.stacks import line_of

LOOP = """
for step in steps:
    total += step
    if step:
        total -= 1
"""


def test_a_jump_without_a_line_is_charged_to_its_loop():
    code = compile(LOOP, "train.py", "exec")
    back = [i for i in dis.get_instructions(code) if "JUMP" in i.opname and i.argval < i.offset]
    frame = SimpleNamespace(f_code=code, f_lasti=back[-1].offset, f_lineno=None)
    assert line_of(frame) == 2

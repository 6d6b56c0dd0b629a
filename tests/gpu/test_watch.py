"""The watcher's zoo with its tensors on a real GPU, where backward runs in another thread."""

import pytest
import torch

from tests.watching import zoo_healthy, zoo_silent, zoo_values
from tests.watching.conftest import strict_watcher, watched  # noqa: F401
from tests.watching.parts import blamed, serious

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(watched):  # noqa: F811
    def run(script, *broken):
        with torch.device("cuda"):
            try:
                script(*(False for _ in broken))
            except (TypeError, RuntimeError) as error:
                pytest.skip(f"the script itself needs the CPU: {str(error)[:60]}")
            return watched(script, *broken)

    return run


@pytest.mark.parametrize("name", [*zoo_values.CASES, *zoo_silent.CASES])
def test_a_fault_is_blamed_on_its_line_and_its_twin_passes(on_gpu, name):
    script, code, *_ = (zoo_values.CASES | zoo_silent.CASES)[name]
    (finding,) = on_gpu(script, True).findings
    assert finding.code == code
    assert "# blame" in blamed(finding)
    assert serious(on_gpu(script, False)) == []


@pytest.mark.parametrize("name", zoo_healthy.CASES)
def test_a_healthy_script_is_left_in_peace(on_gpu, name):
    assert serious(on_gpu(zoo_healthy.CASES[name])) == []

"""Short rows, which a real GPU stages in shared memory. CI interprets that; the double cannot."""

import pytest
import torch

import workbench
from tests.cuda.test_ptx import SHORT_ROWS, shifted, uniform

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("width", "dtype", "masked"), [*SHORT_ROWS, (63, torch.float64, True)])
def test_whole_ragged_and_unaligned_tiles_draw_as_on_the_cpu(width, dtype, masked):
    samplers = workbench.Sampler(7, "cuda"), workbench.Sampler(7, "cpu")
    for count, by in ((1, 0), (300_001, 0), (5001, 1)):
        rows = uniform(count, width).to(dtype)
        mask = rows >= rows.median(-1, keepdim=True).values
        on_gpu, on_cpu = (
            sampler.sample(
                shifted(rows.to(sampler.device), by),
                mask=shifted(mask.to(sampler.device), 3 * by) if masked else None,
            )
            for sampler in samplers
        )
        assert torch.equal(on_gpu.cpu(), on_cpu)


@pytest.mark.parametrize("width", [4, 64])
def test_each_of_16_million_rows_is_read_and_the_first_invalid_one_is_reported(width):
    sampler, count = workbench.Sampler(0, "cuda"), 2**24 + 5
    if torch.cuda.mem_get_info()[0] < 2 * 4 * count * width:
        pytest.skip("the card has too little memory")
    certain = torch.randint(width, (count, 1), device="cuda")
    rows = torch.zeros(count, width, device="cuda").scatter_(1, certain, 1.0)
    assert torch.equal(sampler.sample(rows).long(), certain[:, 0])
    rows[[9_000_001, count - 1]] = torch.nan
    sampler.sample(rows)
    with pytest.raises(ValueError, match="row 9000001 holds NaN"):
        sampler.check()

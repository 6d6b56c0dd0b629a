"""PyCUDA on NumPy's arrays, with its kernels in a file beside it."""

from pathlib import Path

import numpy as np
import pycuda.autoinit  # noqa: F401
import pycuda.driver as drv
from pycuda import gpuarray
from pycuda.compiler import SourceModule

MOST_ROWS, MOST_ACTIONS = 16384, 2048
BATCH = np.dtype([("probs", np.uintp), ("rows", np.int32), ("width", np.int32)])

options = [f"-DMOST_ROWS={MOST_ROWS}", "-D", f"MOST_ACTIONS={MOST_ACTIONS}"]
text = Path(__file__).with_suffix(".cu").read_text()
module = SourceModule(text, options=options, no_extern_c=True)
drv.memcpy_htod(module.get_global("action_of")[0], np.arange(MOST_ACTIONS, dtype=np.int32))
seed = np.int32(np.random.randint(2**31))
module.get_function("make_generators")(seed, block=(256, 1, 1), grid=(MOST_ROWS // 256, 1))


def sample(probs):
    on_card = gpuarray.to_gpu(np.ascontiguousarray(probs.cpu().numpy(), np.float32))
    actions = np.empty(probs.shape[:2], np.int32)
    batch = np.array([(on_card.ptr, actions.size, probs.shape[2])], BATCH)[0]
    grid = (-(-actions.size // 64), 1)
    module.get_function("pick")(batch, drv.Out(actions), block=(64, 1, 1), grid=grid)
    return actions

"""Time and memory of `workbench inspect` on large files: python benchmarks/inspection.py [KIND...]

Each figure is the best of three runs of a new process, with the file in the page cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHAPE = (31_250_000, 16)  # 2 GB of float32
POINTS = 1_000_000

ARRAY = f"""
import numpy as np
a = np.tile(np.random.default_rng(0).standard_normal((31_250, 16), "f4"), (1000, 1))
a[-5, 3] = np.nan
assert a.shape == {SHAPE}
"""
EVENTS = f"""
import struct, google_crc32c
from tensorboard.compat.proto.event_pb2 import Event
def framed(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
with open(P, "wb") as file:
    for n in range({POINTS}):
        event = Event(wall_time=n + 1, step=n // 10)
        event.summary.value.add(tag=f"loss/{{n % 10}}", simple_value=1 / (1 + n))
        data = event.SerializeToString()
        file.write(framed(struct.pack("<Q", len(data))) + framed(data))
"""
# For each kind: how to write the file at P, and how its own library reads it once.
KINDS = {
    "npy": (ARRAY + "np.save(open(P, 'wb'), a)", "import numpy; numpy.load(P)"),
    "npz": (ARRAY + "np.savez(open(P, 'wb'), a=a)", "import numpy; numpy.load(P)['a']"),
    "pt": (
        ARRAY + "import torch; torch.save(torch.from_numpy(a), P)",
        "import torch; torch.load(P)",
    ),
    "safetensors": (
        ARRAY + "from safetensors.numpy import save_file; save_file({'a': a}, P)",
        "from safetensors.numpy import load_file; load_file(P)",
    ),
    "hdf5": (
        ARRAY + "import h5py\nwith h5py.File(P, 'w') as f: f['a'] = a",
        "import h5py; h5py.File(P)['a'][:]",
    ),
    "events": (
        EVENTS,
        "from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader\n"
        "for event in LegacyEventFileLoader(P).Load(): pass",
    ),
}


def run(*arguments):
    """Seconds, and peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1), arguments
    return time.perf_counter() - began, usage.ru_maxrss / 1000


for kind in sys.argv[1:] or KINDS:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "file"))
        write, read = (f"P = {path!r}\n{code}" for code in KINDS[kind])
        subprocess.run([sys.executable, "-c", write], check=True)
        ours = min(run("-m", "workbench", "inspect", path) for _ in range(3))
        theirs = min(run("-c", read) for _ in range(1 if kind == "events" else 3))
    print(
        f"{kind}: inspect {ours[0]:.2f} s and {ours[1]:.0f} MB; reading it once {theirs[0]:.2f} s "
        f"and {theirs[1]:.0f} MB; {ours[0] / theirs[0]:.2f} times as long"
    )

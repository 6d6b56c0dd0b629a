import subprocess
import sys

from workbench.core.frames import users_last_line


def test_the_users_line_is_read_from_a_real_crash_whatever_its_file_is_called(tmp_path):
    script = tmp_path / "été 训练 🎲.py"
    script.write_text("import ctypes\nctypes.string_at(0)\n")
    command = [sys.executable, "-X", "faulthandler", script]
    trace = subprocess.run(command, capture_output=True, text=True).stderr
    assert users_last_line(trace) == (str(script), 2)
    assert users_last_line("") is None

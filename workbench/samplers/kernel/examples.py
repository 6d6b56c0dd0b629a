"""What the page and the engine both know about plain CUDA kernels."""

from pathlib import Path

EDITOR_FILE = "editor.cu"
MAX_SOURCE_BYTES = 1_000_000
_EXAMPLE = Path(__file__).parents[2] / "cuda" / "example.cu"


def example_source() -> str:
    """A correct kernel: the editor starts with it, and the gallery breaks it."""
    return _EXAMPLE.read_text(encoding="utf-8")

"""What a launched command has printed."""

import param
from panel.custom import JSComponent

from workbench.views.common.assets import ASSETS


class OutputPane(JSComponent):
    """A box of plain text that follows its own end, and stays where the reader has scrolled to."""

    text = param.String("")

    _esm = (ASSETS / "output.js").read_text(encoding="utf-8")

    def __init__(self) -> None:
        super().__init__(sizing_mode="stretch_width", margin=(2, 8))  # type: ignore[no-untyped-call]

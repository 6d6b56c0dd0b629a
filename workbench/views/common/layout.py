"""The layout that all views share. assets/page/page.css fits it, and every row, to the screen."""

from collections.abc import Sequence

import panel as pn


def beside(
    controls: Sequence[object],
    main: Sequence[object],
    top: Sequence[object] = (),
    width: int = 290,
) -> pn.Column:
    """Puts the controls in a side bar. A phone shows `top` above them, and `main` below."""
    parts = [pn.Column(*controls, width=width, margin=(6, 4, 0, 6), css_classes=["side"])]
    parts += [
        pn.Column(*objects, sizing_mode="stretch_width", margin=(0, 8, 0, 0), css_classes=[name])
        for name, objects in (("top", top), ("main", main))
        if objects
    ]
    return pn.Column(*parts, sizing_mode="stretch_width", css_classes=["workspace"])

"""A button that saves a file."""

from typing import Any

import panel_material_ui as pmui


class Download(pmui.FileDownload):  # type: ignore[misc]
    """A slow browser would send the file back, and a large one would end its connection."""

    def _get_model(self, *arguments: Any, **options: Any) -> Any:
        model = super()._get_model(*arguments, **options)
        model.data.syncable = False
        return model

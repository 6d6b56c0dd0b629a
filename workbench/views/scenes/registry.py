"""Which scene goes with which settings."""

from workbench.settings.offline import OfflineSettings
from workbench.settings.presets import PRESETS
from workbench.settings.runs import RunSettings
from workbench.settings.training import TrainSettings
from workbench.views.scenes.base import Scene
from workbench.views.scenes.cartpole import CartPoleScene
from workbench.views.scenes.offline import OfflineScene

_SCENES: dict[type[RunSettings], type[Scene]] = {
    TrainSettings: CartPoleScene,
    OfflineSettings: OfflineScene,
}


def scene_type(preset: object) -> type[Scene]:
    kinds = PRESETS[str(preset)].mro() if str(preset) in PRESETS else []
    return next((_SCENES[kind] for kind in kinds if kind in _SCENES), Scene)

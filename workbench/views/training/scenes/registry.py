"""Which scene goes with which settings."""

from workbench.learn.offline.settings import OfflineSettings
from workbench.learn.ppo.curriculum import EconomySettings
from workbench.learn.ppo.settings import PPOSettings, TagSettings, TrainSettings
from workbench.learn.presets import PRESETS
from workbench.learn.sac.settings import SacSettings
from workbench.learn.settings import RunSettings
from workbench.views.common.curves import Curve, curve_of
from workbench.views.training.scenes.base import Scene
from workbench.views.training.scenes.economy import EconomyScene
from workbench.views.training.scenes.offline import OfflineScene
from workbench.views.training.scenes.on_policy import CartPoleScene, RolesScene, TagScene
from workbench.views.training.scenes.sac import SacScene

_SCENES: dict[type[RunSettings], type[Scene]] = {
    TrainSettings: CartPoleScene,
    TagSettings: TagScene,
    EconomySettings: EconomyScene,
    PPOSettings: RolesScene,
    SacSettings: SacScene,
    OfflineSettings: OfflineScene,
}


def scene_type(preset: object) -> type[Scene]:
    kinds = PRESETS[str(preset)].mro() if str(preset) in PRESETS else []
    return next((_SCENES[kind] for kind in kinds if kind in _SCENES), Scene)


def described(metric: str, preset: object) -> Curve:
    return scene_type(preset).describe(metric) or curve_of(metric)

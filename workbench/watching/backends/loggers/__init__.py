"""Copies the scalars that a script gives to other loggers into the run's curves."""

from workbench.watching.backends.loggers.frameworks import Frameworks
from workbench.watching.backends.loggers.relay import Relay
from workbench.watching.backends.loggers.tensorboard import TensorBoard
from workbench.watching.backends.loggers.wandb import WeightsAndBiases
from workbench.watching.context import Context
from workbench.watching.curves import Curves


def follow_loggers(context: Context, curves: Curves) -> None:
    """Hooks each logger once the script has imported it."""
    relay = Relay(context, curves)
    for follower in (TensorBoard, WeightsAndBiases, Frameworks):
        follower(context, relay)

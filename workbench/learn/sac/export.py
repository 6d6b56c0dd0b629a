"""The policy as TorchScript, for a C++ or Fortran host."""

import copy
import io
import warnings

import torch
from torch import Tensor, nn

from workbench.core.errors import InputError
from workbench.learn.sac.networks import Actor


class _Hosted(nn.Module):
    """Takes a host's doubles too, and refuses a single column, which would broadcast."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor, self._width = actor, len(actor.standardise.mean)

    def forward(self, states: Tensor) -> Tensor:
        actions: Tensor = self.actor(states.float().reshape(states.size(0), self._width))
        return actions


def torchscript(actor: Actor) -> bytes:
    """Traced on the CPU, and then checked against the policy at another number of agents."""
    policy = copy.deepcopy(actor).cpu().eval().requires_grad_(False)
    mean, scale = policy.standardise.mean, policy.standardise.scale
    spread = torch.randn(12, len(mean), generator=torch.Generator().manual_seed(0))
    example, other = (mean + scale * spread.float()).split([5, 7])
    expected, content = policy(other), io.BytesIO()
    with warnings.catch_warnings():
        # torch prefers torch.export, but TorchScript is what these hosts load.
        warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")
        traced = torch.jit.trace(_Hosted(policy).eval(), example, check_trace=False)
        try:
            actions = traced(other)
            agrees = actions.shape == expected.shape and torch.allclose(
                actions, expected, atol=1e-6
            )
        except RuntimeError:
            agrees = False
        if not agrees:
            raise InputError(
                "The traced policy gives other actions than the policy. Its forward must not "
                "branch on values or on the number of agents."
            )
        torch.jit.save(traced, content)
    return content.getvalue()

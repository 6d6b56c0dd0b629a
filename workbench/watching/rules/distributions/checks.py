"""The checks of distributions, and the form in which a search of the tape gives a fault."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from workbench.core.checks import Check
from workbench.core.findings import Severity
from workbench.watching.learning.blame import Blame
from workbench.watching.sites import Site

DENSITY = Check(
    code="policy.density",
    severities=("error", "warning"),
    commands=("watch",),
    summary="A policy's probabilities are not those of its actions.",
    explanation="""
        It is found from the operations and their values, in `torch.distributions` and in formulas
        written by hand. `evidence.slip` says which it is:

        - `axis`: a softmax, a `logsumexp` or a division by a sum runs along another axis than the
          one that is then drawn from, indexed by actions, or summed over in an expectation.
        - `logits`: probabilities are normalised again as if they were logits. It is a warning if
          they were scaled first.
        - `probabilities`: log-probabilities are used as probabilities; or, as a warning, the raw
          outputs of a linear layer are.
        - `squashing`: the action is the tanh of a Gaussian draw, and the Gaussian is evaluated at
          the action. Or the log-probability is added to a critic's value, and its correction for
          tanh is missing, has the wrong sign or size, or is of the wrong variable. In a ratio or
          a score-function gradient the correction cancels, so none is asked for there.
        - `joint`, a warning: a Gaussian's log-probabilities are averaged over the action's
          dimensions, or only one of them is used.
        - `gaussian`: a Gaussian's log-probability lacks the logarithm of a deviation that learns,
          or has it with the wrong sign or size.
        - `logarithm`, a warning: advantages weight an action's probability, not its logarithm.
    """,
    bad="policy = Categorical(logits=network(obs).softmax(-1))",
    good="policy = Categorical(logits=network(obs))",
    unchecked="no normalised distribution or squashed Gaussian was seen to be drawn from or scored",
)
DETACHED = Check(
    code="policy.detached",
    severities=("error", "warning"),
    commands=("watch",),
    summary="A term of an actor's loss sends no gradient to the actor.",
    explanation="""
        The loss adds a critic's value of an action, but the action came from `sample()`, was
        detached, or is not the actor's. Another term, such as the entropy, may still move the
        actor, so it looks as if it learns. A value that weights a log-probability needs no
        gradient, and is not judged.

        It is a warning if the term that is detached is the entropy.
    """,
    bad="loss = -critic(obs, policy.sample().tanh()).mean()",
    good="loss = -critic(obs, policy.rsample().tanh()).mean()",
    unchecked="no loss was seen to add a critic's value of an actor's action",
)
NOISE = Check(
    code="policy.noise",
    severities=("warning",),
    commands=("watch",),
    summary="One draw of noise serves a whole batch.",
    explanation="""
        Noise of the size of one action is added to a network's output for many rows. So all
        environments explore in the same direction, or the noise does not average out of a batch.
        Noise on weights, observations or hidden features is not judged. Noise from NumPy is found
        by comparing the actions that a vector environment is given with the network's output; the
        finding then blames the line at which that output left torch.
    """,
    bad="action = actor(obs) + 0.1 * torch.randn(action_size)",
    good="action = actor(obs) + 0.1 * torch.randn(len(obs), action_size)",
    unchecked="no noise from torch was seen to be added to a batch of a network's outputs",
)
KL = Check(
    code="policy.kl",
    severities=("error", "warning"),
    commands=("watch",),
    summary="A KL divergence is not 0 between equal distributions, or not least there.",
    explanation="""
        The script's own formula is run again on other inputs, whether or not it feeds a loss. The
        closed form for Gaussians, the estimate `exp(d) - d - 1` and the sum over a categorical
        distribution are recognised.

        It is an error if a term has the wrong sign or size, or if probabilities stand where their
        logarithms belong. It is a warning if the formula is only offset, by a constant or by an
        epsilon, and by 0.003 nats or more at the policy's present deviation.
    """,
    bad="kl = (ref_logp - logp).exp() + (ref_logp - logp) - 1",
    good="kl = (ref_logp - logp).exp() - (ref_logp - logp) - 1",
    unchecked="no formula of a KL divergence was recognised",
)
DIVISOR = Check(
    code="rollout.divisor",
    severities=("error",),
    commands=("watch",),
    summary="Advantages are divided by a deviation that is only rounding error.",
    explanation="""
        When the scores behind a deviation tie, it is 0 but for rounding. A score that is not among
        them then gets an advantage of 500 or more, which drowns the rest of its batch. The finding
        blames the comparison that let the deviation through, or else the division. A group that
        ties altogether has numerators of 0 too, and does no harm.
    """,
    bad="advantage = torch.where(spread > 0, gain / spread, gain)",
    good="advantage = torch.where(spread > 1e-3, gain / spread, gain)",
    unchecked="no advantages were seen to be divided by a deviation",
)


class Fault(NamedTuple):
    """A slip that a search has found. One of each kind is reported for a cause."""

    slip: str
    severity: Severity
    message: str
    fix: str
    site: Site
    evidence: dict[str, Any]
    cause: Site | None = None
    """The line that stands for it, if several lines may show the same slip."""
    locate: Callable[[Blame], Site | None] | None = None
    """Finds a better line among the script's statements."""


Verdicts = Iterator[Fault | None]
"""One for each thing that a search could judge: its fault, or None if it is sound."""

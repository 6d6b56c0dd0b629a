"""The checks of how a script draws its actions."""

from workbench.core.checks import Check

_NO_PAIRS = "no draw was seen whose action a policy gradient then scored with the same weights"

SCORING = Check(
    code="policy.scoring",
    severities=("error", "warning"),
    commands=("watch",),
    summary="The distribution that scores an action is not the one that drew it.",
    explanation="""
        Each row of a policy gradient is paired with its draw, by the input of the policy's last
        layer, while that layer's weights are unchanged. `evidence.slip` names the difference:

        - `temperature`: only one side scales the logits, or they scale them differently.
        - `mask`: only one side masks actions. For tokens it is a warning.
        - `shift`: each token is scored by the distribution that drew its neighbour.
        - `dropout`, a warning: the two passes drop different features.
        - `squashed`, `scaled`, `clipped`: a Gaussian scores that form of its draw, and not the draw
          itself. Clipping is a warning if there is no ratio, and is left alone if that is 1.
        - `variance`: Gaussian noise is scaled by the variance, or the density is too wide or narrow
          in that way. `deviation`, a warning: the two deviations differ by a factor.

        Top-k and top-p sampling, a mixture with random actions, an actor that lags, and a
        difference that an importance weight corrects are not accused. If the difference also moves
        PPO's ratio, the one finding is `ppo.ratio`, with this cause and this line.
    """,
    bad="""
        token = torch.multinomial((logits / 0.7).softmax(-1), 1)
        log_prob = model(text).log_softmax(-1).gather(-1, tokens)
    """,
    good="""
        token = torch.multinomial((logits / 0.7).softmax(-1), 1)
        log_prob = (model(text) / 0.7).log_softmax(-1).gather(-1, tokens)
    """,
    unchecked=_NO_PAIRS,
)
GREEDY = Check(
    code="acting.greedy",
    severities=("error",),
    commands=("watch",),
    summary="A policy gradient is taken of actions that were chosen greedily, not drawn.",
    explanation="""
        Every action that the gradient weights is the policy's likeliest, or its Gaussian's mean.
        Nothing else is tried, so nothing better can be found. For discrete actions, draws must have
        had less than one chance in 100,000 of that, so a policy that has become deterministic is
        not accused. Nor are greedy episodes that are not trained on, or behaviour cloning.
    """,
    bad="action = policy.probs.argmax(-1)",
    good="action = policy.sample()",
    unchecked=_NO_PAIRS,
)
DRAWS = Check(
    code="acting.draws",
    severities=("warning", "note"),
    commands=("watch",),
    summary="Actions are not independent draws from the policy's probabilities.",
    explanation="""
        A sample of the draws goes through the sequential tests of `workbench train`, which reject a
        correct sampler in at most one run of a thousand, however long it is. It is a warning if
        they reject, and the draws of neighbouring environments or steps are strongly correlated.
        Other rejections are notes, since random exploration and greedy evaluation cause them too.

        `torch.distributions` is followed through the whole run, and other ways to draw only in
        traced windows. Draws made outside torch are compared with the last softmax before the step.
    """,
    bad="actions = (probs.cumsum(-1) < torch.rand(1)).sum(-1)",
    good="actions = (probs.cumsum(-1) < torch.rand(len(probs), 1)).sum(-1)",
    unchecked="too few actions were seen to be drawn from a policy's probabilities",
)

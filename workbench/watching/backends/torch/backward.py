"""Traces one backward pass, node by node. Torch runs its usual formulas, outside the mode."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from workbench.watching.arrays import kind_of
from workbench.watching.backends.torch.explain import explain_backward
from workbench.watching.backends.torch.links import computed_by, edges_of
from workbench.watching.backends.torch.taint import keep
from workbench.watching.backends.torch.tape import KEPT_BYTES, Entry
from workbench.watching.backends.torch.tensors import dense, measurable, node_of, sizes, unobserved
from workbench.watching.backends.torch.tracer import Tracer
from workbench.watching.origins import Kind, Origin, Taint
from workbench.watching.sites import Site


class Flow(NamedTuple):
    """The gradients that came into a node, and those that it passed on."""

    node: Any
    incoming: Sequence[torch.Tensor | None]
    outgoing: Sequence[torch.Tensor | None]


class BackwardTrace:
    """The gradients that passed each node of one backward pass, and the origin of any NaN."""

    def __init__(self, tracer: Tracer, roots: Iterable[torch.Tensor], step: int, site: Site):
        self._tracer, self._step, self._site = tracer, step, site
        self.flows: list[Flow] = []
        self.leaves: dict[Any, torch.Tensor] = {}
        self._taints: dict[Any, Taint] = {}
        self._followed = self._bytes = 0
        self._hooks = []
        for node in nodes_of(roots):
            if hasattr(node, "variable"):
                self.leaves[node] = node.variable
            else:
                self._hooks.append(node.register_hook(partial(self._passed, node)))

    def _passed(self, node: Any, outgoing: Any, incoming: Any) -> None:
        with self._tracer.guard:
            self.flows.append(Flow(node, incoming, outgoing := computed_by(node, outgoing)))
            for gradient in filter(dense, outgoing):
                self._bytes += gradient.nbytes
            if self._bytes > KEPT_BYTES:
                with unobserved():
                    self._follow()
                self.flows, self._followed, self._bytes = [], 0, 0

    def forward_of(self, node: Any) -> tuple[Site | None, Entry | None]:
        """The line that made one of its nodes and, if it is still on the tape, the operation."""
        return self._tracer.forward_of(node)

    def gradient_at(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The loss's gradient with respect to a result of the forward pass, over all its uses."""
        flow = self._by_node.get(node_of(tensor))
        return flow.incoming[tensor.output_nr] if flow else None

    def gradient_through(self, result: torch.Tensor, read: torch.Tensor) -> torch.Tensor | None:
        """The part of `read`'s gradient that came from the one operation that made `result`."""
        if flow := self._by_node.get(node_of(result)):
            for (node, number), gradient in zip(
                flow.node.next_functions, flow.outgoing, strict=False
            ):
                is_leaf = getattr(node, "variable", None) is read
                if is_leaf or (node is node_of(read) and node and number == read.output_nr):
                    return gradient
        return None

    @cached_property
    def _by_node(self) -> dict[Any, Flow]:
        """For use once the pass has ended. Past `KEPT_BYTES`, the earlier flows are gone."""
        return {flow.node: flow for flow in self.flows}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def taint_to(self, leaf: torch.Tensor | None) -> Taint | None:
        """The origin of the non-finite gradient of this leaf, or without one, the latest."""
        self._follow()
        taints = [
            (v, self._taints[node]) for node, v in self.leaves.items() if node in self._taints
        ]
        fallback = next(reversed(self._taints.values()), None) if leaf is None else None
        return next((taint for variable, taint in taints if variable is leaf), fallback)

    def taint_to_any(self) -> Taint | None:
        """The origin of a non-finite gradient that reached some leaf."""
        self._follow()
        return next((self._taints[node] for node in self.leaves if node in self._taints), None)

    def _follow(self) -> None:
        flows, self._followed = self.flows[self._followed :], len(self.flows)
        gradients = {id(g): g for flow in flows for g in flow.outgoing if measurable(g)}
        kinds = dict(zip(gradients, map(kind_of, sizes(list(gradients.values()))), strict=True))
        for flow in flows:
            inherited = self._taints.get(flow.node)
            pairs = zip(flow.node.next_functions, flow.outgoing, strict=False)
            for (following, _), gradient in pairs:
                if following is not None and (kind := kinds.get(id(gradient))):
                    if inherited:
                        site = self._tracer.forward_of(flow.node)[0]
                        name = f"{op_name(flow.node)}, backward"
                        taint = inherited.through(site, name) if site else inherited
                    else:
                        taint = self._from_forward(flow) or Taint(
                            self._origin(flow, gradient, kind)
                        )
                    self._taints.setdefault(following, taint)

    def _from_forward(self, flow: Flow) -> Taint | None:
        """The derivative may only show what the forward pass had hidden, as tanh hides ∞."""
        site, entry = self._tracer.forward_of(flow.node)
        for value in entry.inputs if entry and site else ():
            taint = self._tracer.taints.taint_of(value)
            known = taint and (taint.origin.absorbed or taint.origin.stage == "env")
            if taint and site and known and not value.isfinite().all():
                return taint.through(site, f"{op_name(flow.node)}, backward")
        return None

    def _origin(self, flow: Flow, gradient: Any, kind: Kind) -> Origin:
        site, entry = self._tracer.forward_of(flow.node)
        name = entry.op.name if entry else op_name(flow.node)
        read = entry.inputs if entry else []
        inputs = [keep(value) for value in read if measurable(value)]
        incoming = next((keep(g) for g in flow.incoming if g is not None and measurable(g)), None)
        result = keep(gradient)
        explanation = partial(explain_backward, name, inputs, incoming, result, kind)
        origin = Origin(
            "backward", kind, self._step, site or self._site, name, explanation, bool(site)
        )
        origin.tensors = {"inputs": inputs, "incoming_gradient": incoming, "output": result}
        return origin


def nodes_of(roots: Iterable[torch.Tensor]) -> Iterator[Any]:
    """All of autograd's graph. A node with a `variable` stands for that leaf."""
    waiting = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for following, _ in edges_of(node):
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)


def op_name(node: Any) -> str:
    """`LogSoftmaxBackward0` is `log_softmax`."""
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()

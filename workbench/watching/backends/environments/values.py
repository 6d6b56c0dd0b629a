"""Checks what goes into an environment, and what comes out of it, for NaN and infinity."""

import math
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.core.common_checks import INF, NAN
from workbench.envs.conventions import convention_of
from workbench.watching.arrays import is_tensor, leaves, nonfinite, on_gpu
from workbench.watching.backends.environments.origins import EnvOrigins, LineTracer, SpoiledLayer
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.context import Context
from workbench.watching.deferred import MOST_WAITING
from workbench.watching.events import TorchLoaded, on
from workbench.watching.incidents import Incidents, Sink
from workbench.watching.origins import Kind, Taint
from workbench.watching.sites import Site, here

if TYPE_CHECKING:
    from workbench.watching.backends.torch.tracing import Tracing

KEPT_BYTES = 256_000_000
"""Of a GPU's tensors, until the next update. Past that, only the sum of each row is kept."""


class Layer(NamedTuple):
    """An environment or a wrapper, with the method that was called."""

    env: Any
    method: Any
    is_outermost: bool


class _Returned(NamedTuple):
    """One array that went through a layer."""

    sink: Sink
    name: str
    array: Any
    layer: Layer
    batched: bool
    rows: Any
    """The number of each row's environment, if a pool returned only some."""
    env_step: int
    is_step: bool
    """Otherwise a reset after that step returned it."""


class _Waiting(NamedTuple):
    """A copy of a GPU's tensor, to be checked at the next update."""

    returned: _Returned
    original: weakref.ref[Any]
    site: Site


class _Call(threading.local):
    """What the inner layers have returned during one call of the outermost."""

    spoiled_layer: SpoiledLayer | None = None
    placed: Taint | None = None
    """From the innermost batched layer: a normaliser further out spoils every row."""
    has_lines = False
    warnings_before = 0

    def __init__(self) -> None:
        self.makers: dict[int, tuple[Any, Layer]] = {}
        """By the id of a GPU's tensor: itself, and the innermost layer that returned it."""


class EnvValues:
    """Reports a non-finite value with the innermost layer that returned it. Call it unobserved.

    To read a GPU's tensor would be to wait for the device, so those are checked at the next update.
    """

    def __init__(
        self,
        context: Context,
        incidents: Incidents,
        warnings: NumpyWarnings,
        lines: LineTracer,
        is_environment: Callable[[Any], bool],
    ) -> None:
        self._findings, self._clock = context.findings, context.clock
        self._deferred, self._incidents, self._warnings = context.deferred, incidents, warnings
        self._origins = EnvOrigins(context.clock, lines, warnings)
        self._is_environment = is_environment
        self._torch: Tracing | None = None
        self._call = _Call()
        self._waiting: list[_Waiting] = []
        self._bytes = 0
        context.events.subscribe(self)

    @on(TorchLoaded)
    def _see_torch(self, event: TorchLoaded) -> None:
        self._torch = event.tracing

    def begin(self, has_lines: bool, warnings_before: int) -> None:
        """Call it before a call's first `check`, with the count of warnings from its start."""
        call = self._call
        call.spoiled_layer = call.placed = None
        call.has_lines, call.warnings_before = has_lines, warnings_before

    def check_action(self, layer: Layer, action: Any) -> None:
        if _is_finite_on_cpu(action):
            return
        if parts := _on_gpu(action, Sink.ACTION):
            step = self._clock.env_steps + 1
            for name, part in parts:
                self._put_off(_Returned(Sink.ACTION, name, part, layer, False, None, step, True))
        elif kind := nonfinite(action):
            self._report_action(action, kind, here())

    def _report_action(self, action: Any, kind: Kind, site: Site) -> None:
        taint = self._torch and self._torch.taint_of(action, kind)
        taint = taint or (self._torch and self._torch.hindsight.origin_of_action(kind))
        taint = taint or Taint(self._origins.action(kind, site))
        self._incidents.reached(Sink.ACTION, site, kind, taint)

    def check(self, layer: Layer, parts: dict[Sink, Any], rows: Any, is_step: bool) -> None:
        """Takes a layer's observation and, of a step, its reward. The clock has counted the step
        if that layer is the outermost.
        """
        if all(map(_is_finite_on_cpu, parts.values())):
            return
        env, makers = layer.env, self._call.makers
        step = self._clock.env_steps + (is_step and not layer.is_outermost)

        def returned(sink: Sink, name: str, array: Any, by: Layer) -> _Returned:
            batched = convention_of(env).has_rows(env, array, parts.get(Sink.REWARD))
            return _Returned(sink, name, array, by, batched, rows, step, is_step)

        for sink, value in parts.items():
            if tensors := _on_gpu(value, sink):
                for name, tensor in tensors:
                    maker = makers.setdefault(id(tensor), (tensor, layer))[1]
                    if layer.is_outermost and self._is_environment(env):
                        self._put_off(
                            returned(sink, name, tensor, maker._replace(is_outermost=True))
                        )
            elif kind := nonfinite(value):
                name, array = next(
                    leaf for leaf in leaves(value, sink.value) if nonfinite(leaf[1]) == kind
                )
                self._report(returned(sink, name, array, layer), value, kind, here())
                break
        if layer.is_outermost:
            makers.clear()

    def _report(self, found: _Returned, value: Any, kind: Kind, site: Site) -> None:
        """`value` is the script's own object that holds the array, if that is still there."""
        call, (env, method, is_outermost) = self._call, found.layer
        if call.spoiled_layer is None:
            warned = self._warnings.count > call.warnings_before
            call.spoiled_layer = self._origins.layer(
                env, method, kind, call.has_lines, warned, site
            )
        own = value if is_tensor(value) else found.array
        traced = self._torch.taint_of(own, kind) if self._torch and is_tensor(own) else None
        place = found.batched, found.rows, found.env_step, found.is_step
        taint = call.placed or self._origins.taint(
            call.spoiled_layer, traced, found.name, found.array, *place
        )
        call.placed = taint if found.batched else None
        self._incidents.outside_torch = taint.origin
        if is_outermost and self._is_environment(env):
            self._findings.checked |= {NAN.code, INF.code}
            if self._torch:
                self._torch.mark(value, taint)
            self._incidents.reached(found.sink, site, kind, taint)

    def _put_off(self, found: _Returned) -> None:
        tensor = found.array.detach()
        if self._bytes + tensor.nbytes > KEPT_BYTES and tensor.dim() > 1:
            sums = tensor.flatten(1).sum(1)
            copy = found._replace(array=sums, name=f"{found.name}, summed over each row")
        else:
            copy = found._replace(array=tensor.clone())
        self._bytes += copy.array.nbytes
        self._waiting.append(_Waiting(copy, weakref.ref(found.array), here()))
        self._deferred.prepare(self._ask_for_norms)
        if len(self._waiting) >= 4 * MOST_WAITING:
            self._deferred.flush()

    def _ask_for_norms(self) -> None:
        from workbench.watching.backends.torch.tensors import stacked_norms

        waiting, self._waiting, self._bytes = self._waiting, [], 0
        if waiting:
            norms = stacked_norms([each.returned.array for each in waiting])
            self._deferred.read(norms, partial(self._see_norms, waiting))

    def _see_norms(self, waiting: list[_Waiting], norms: Any) -> None:
        """Only the first few are news, and each costs a wait."""
        pairs = zip(waiting, norms.tolist(), strict=True)
        for found, original, site in [each for each, n in pairs if not math.isfinite(n)][:4]:
            if kind := nonfinite(found.array):  # The norm may only have overflowed.
                self.begin(False, self._warnings.count)
                if found.sink is Sink.ACTION:
                    self._report_action(original(), kind, site)
                else:
                    self._report(found, original(), kind, site)


def _is_finite_on_cpu(value: Any) -> bool:
    """The quickest test, for the usual tensor. No means: look properly."""
    if type(value).__name__ != "Tensor" or not is_tensor(value) or on_gpu(value):
        return False
    return not value.is_floating_point() or math.isfinite(value.sum().item())


def _on_gpu(value: Any, sink: Sink) -> list[tuple[str, Any]]:
    """Its tensors of floats that are on a GPU, each with its path."""
    parts = [(sink.value, value)] if is_tensor(value) else leaves(value, sink.value)
    return [(n, part) for n, part in parts if on_gpu(part) and part.is_floating_point()]

"""One traced update, as the rules see it: a loss, and all on the tape that led to it."""

from functools import cached_property
from typing import Any

import torch

from workbench.watching.arrays import as_numpy
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.tape import CONVERSIONS, Entry, Tape, memory_of
from workbench.watching.backends.torch.tensors import measurable
from workbench.watching.sites import Site

# The operations that multiply data by a matrix of weights.
LAYERS = {"addmm", "mm", "mv", "addmv", "bmm", "baddbmm", "linear", "matmul", "convolution"}
LAYERS |= {"conv1d", "conv2d", "mkldnn_rnn_layer", "_cudnn_rnn", "lstm", "gru"}


class Update:
    """A loss and the operations that computed it, with questions about their data flow."""

    def __init__(
        self, tape: Tape, models: Models, loss: torch.Tensor, site: Site, rollout_steps: int
    ) -> None:
        self.tape, self.models, self.loss, self.site = tape, models, loss, site
        self.rollout_steps = rollout_steps
        """Environment steps since the last backward pass: 0 unless it follows a rollout."""
        self.entries = tape.ancestry(loss)
        """Oldest first."""

    def values(self, tensor: torch.Tensor) -> Any:
        """A tensor of floats as a NumPy array; None if the tape has kept only its shape."""
        return as_numpy(tensor) if measurable(tensor) else None

    @cached_property
    def _readers(self) -> tuple[dict[int, list[Entry]], dict[int, list[Entry]]]:
        """By the index of what made a tensor, and by the memory of one that was written into."""
        of_made: dict[int, list[Entry]] = {}
        of_written: dict[int, list[Entry]] = {}
        for entry in self.entries:
            for tensor in entry.inputs:
                if (maker := self.tape.maker(tensor)) and maker.index < entry.index:
                    of_made.setdefault(maker.index, []).append(entry)
                if self.tape.writers(tensor):
                    of_written.setdefault(memory_of(tensor), []).append(entry)
        return of_made, of_written

    @cached_property
    def _draws(self) -> dict[int, Entry]:
        drawn = (entry for entry in self.tape.entries if entry.op.draws and entry.outputs)
        return {memory_of(entry.outputs[0]): entry for entry in drawn}

    def draw_of(self, tensor: torch.Tensor) -> Entry | None:
        """The random draw that filled it. `maker` misses `torch.randn` and its like, which return
        another tensor than the trace saw, on the same memory.
        """
        return self._draws.get(memory_of(tensor))

    def readers(self, entry: Entry) -> list[Entry]:
        """Those that use its result on the way to the loss, looking through mere reshaping."""
        of_made, of_written = self._readers
        found, direct = [], of_made.get(entry.index, [])
        if entry.op.writes:
            later = (r for output in entry.outputs for r in of_written.get(memory_of(output), []))
            direct = [reader for reader in later if reader.index > entry.index]
        for reader in direct:
            reshapes = reader.op.view or reader.op.name in CONVERSIONS
            found += self.readers(reader) if reshapes else [reader]
        return found

    def comes_from(self, tensor: torch.Tensor, before: Entry, among: Any) -> bool:
        """Whether an entry whose index is in `among` made or wrote the tensor."""
        return any(source.index in among for source in self.tape.sources(tensor, before.index))

    def computed_by(self, tensor: torch.Tensor) -> Entry | None:
        """The last operation that did more than reshape it."""
        chain = list(self.tape.behind_views(tensor))
        return chain[-1] if chain else None

    def unstretched(self, tensor: torch.Tensor) -> torch.Tensor:
        """As it was before torch's own code, such as a loss function, broadcast it."""
        maker = self.tape.maker(tensor)
        if maker and maker.op.name == "expand" and maker.site.through:
            return maker.inputs[0]
        return tensor

    def differentiated(self, tensor: torch.Tensor) -> list[Entry]:
        """The part of its ancestry through which gradients flow."""
        found: dict[int, Entry] = {}
        waiting = [tensor]
        while waiting:
            entry = self.tape.maker(waiting.pop())
            if entry and entry.index not in found:
                found[entry.index] = entry
                waiting += [read for read in entry.inputs if read.requires_grad]
        return [found[index] for index in sorted(found)]


def is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def is_copy(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two weights are equal, but for the rounding of a lower precision."""
    alike = one.shape == other.shape and measurable(one) and measurable(other)
    return alike and torch.allclose(one.to(other), other, rtol=1e-2, atol=1e-4)


def operand(tape: Tape, tensor: Any, name: str | None = None) -> dict[str, Any]:
    """A tensor's shape, and where it came from."""
    described = {"shape": list(tensor.shape), "name": name}
    maker = tape.maker(tensor) if isinstance(tensor, torch.Tensor) else None
    while maker and maker.inputs and maker.op.name in ("detach", "alias", "t", "expand"):
        earlier = tape.maker(maker.inputs[0])
        if earlier is None or maker.inputs[0].shape != tensor.shape:
            break
        maker = earlier
    if maker is None:
        return described
    return described | {"op": maker.op.name.replace("lift_fresh", "tensor")} | maker.site.describe()

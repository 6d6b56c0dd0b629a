"""Turns a typed function into machine code as Numba does, with the emulation's checks added."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils, config, ir
from numba.core.errors import TypingError
from numba.core.lowering import Lower

from workbench.auditing.subjects.hosted.numba.builder import WORD, Builder
from workbench.auditing.subjects.hosted.numba.state import READ, WRITE
from workbench.core.findings import Where

_PLAIN = (types.Integer, types.Float, types.Boolean)
_MAKING = ("binop", "unary", "arrayexpr", "build_list", "build_set", "build_map")
_VIEWS = "reshape ravel view transpose swapaxes asarray expand_dims broadcast_to carray farray"
_IGNORING_NAN = {max: "llvm.maxnum", min: "llvm.minnum"}


def entry_name(function: Any) -> str:
    """Names the program's entry, given the description of its kernel."""
    return f"{function.mangled_name}_threads"


class CheckedLower(Lower):  # type: ignore[misc]
    """Its `metadata` has the `program`, and whether this function `is_kernel`."""

    builder: Builder

    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        self.builder = Builder(self.entry_block, self.context, self.metadata["program"])
        self.call_helper = self.call_conv.init_call_helper(self.builder)

    def lower_normal_function(self, fndesc: Any) -> None:
        super().lower_normal_function(fndesc)
        if self.metadata["is_kernel"]:
            self.function.attributes.add("noinline")  # or it would be compiled twice
            kind = llvm.FunctionType(llvm.VoidType(), [])
            entry = llvm.Function(self.module, kind, entry_name(fndesc)).append_basic_block()
            Builder(entry, self.context, self.builder.program).run_threads(self.function)

    def pre_block(self, block: Any) -> None:
        super().pre_block(block)
        self._label = next(label for label, each in self.blocks.items() if each is block)

    def lower_inst(self, inst: Any) -> None:
        builder = self.builder
        value: Any = getattr(inst, "value", None)
        builder.where = Where(inst.loc.filename, inst.loc.line)
        operation = value.op if isinstance(value, ir.Expr) else None
        if self.metadata["is_kernel"] and (operation == "call" or isinstance(inst, ir.Return)):
            builder.set("line", inst.loc.line)
        if isinstance(inst, ir.StaticRaise | ir.DynamicRaise):
            builder.fail("raise", name=getattr(inst.exc_class, "__name__", ""))
            return
        if isinstance(inst, ir.Jump | ir.Branch):
            # Every loop has a jump to a block that does not come later.
            if back := [label for label in inst.get_targets() if label <= self._label]:
                builder.burn_fuel(counts=any(self.blocks[back[0]].find_exprs("iternext")))
        elif isinstance(inst, ir.SetAttr | ir.StaticSetItem):
            name = inst.attr if isinstance(inst, ir.SetAttr) else inst.index
            self._watch_field(inst.target, name, inst.value)
        elif operation in ("getattr", "static_getitem"):
            self._watch_field(value.value, value.attr if operation == "getattr" else value.index)
        if operation and self._allocates(value, self.typeof(inst.target.name)):
            if getattr(config, "CUDA_ENABLE_NRT", False):  # NVIDIA's package has a heap.
                builder.refuse("a kernel that allocates")
            problem = "A kernel cannot allocate an array or a list; use cuda.local.array."
            raise TypingError(problem, inst.loc)
        super().lower_inst(inst)

    def lower_print(self, inst: Any) -> None:
        """Prints nothing: the audit makes millions of draws."""

    def lower_call(self, resty: Any, expr: Any) -> Any:
        self.builder.array_name = _written_name(expr.args[0]) if expr.args else ""
        called = getattr(self.typeof(expr.func.name), "typing_key", None)
        if called in (max, min) and len(expr.args) == 2 and isinstance(resty, types.Float):
            a, b = (self._load_as(arg, resty) for arg in expr.args)
            name = f"{_IGNORING_NAN[called]}.{a.type.intrinsic_name}"
            return self.builder.call_c(name, a.type, a, b)
        return super().lower_call(resty, expr)

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        self._check_access(value, index, signature)
        return super().lower_getitem(resty, expr, value, index, signature)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> Any:
        self._check_access(target, index, signature, value)
        return super().lower_setitem(target, index, value, signature)

    def _allocates(self, expr: Any, result: Any) -> bool:
        if not isinstance(result, types.Array | types.List | types.Set | types.DictType):
            return False
        if expr.op != "call":
            return expr.op in _MAKING
        called = self.typeof(expr.func.name)
        key = getattr(called, "typing_key", None)
        if isinstance(key, np.ufunc):
            return len(expr.args) == key.nin
        name = key[1] if isinstance(key, tuple) else getattr(key, "__name__", str(key))
        is_ours = str(getattr(key, "__module__", "")).startswith(__package__)
        gives_a_view = name.removeprefix("array.") in _VIEWS.split()
        return not (isinstance(called, types.Dispatcher) or is_ours or gives_a_view)

    def _check_access(self, target: Any, index: Any, signature: Any, stored: Any = None) -> None:
        builder, (kind, index_kind) = self.builder, signature.args[:2]
        if isinstance(kind, types.NumpyFlatType):
            builder.refuse("indexing an array's flat")
        if not isinstance(kind, types.Array) or isinstance(index_kind, types.StringLiteral):
            return
        builder.array_name, access = _written_name(target), WRITE if stored else READ
        array, key = self._load_as(target, kind), self._load_as(index, index_kind)
        axes, bits = self._axes(kind, index_kind, key), self._bits(stored, kind.dtype)
        if all(axes):
            pointer = builder.element(kind, array, [*filter(None, axes)], access=access)
            if stored or not isinstance(kind.dtype, types.Record):  # A record is read by field.
                builder.watch(pointer, access, bits)
            return
        builder.check_index(kind, self._parts(kind, array), axes, access=access)
        if stored:
            builder.set("wrote", 1)
            with builder.if_careful():
                self._watch_slice((kind, index_kind), (array, key), bits)

    def _axes(self, kind: Any, index_kind: Any, key: Any) -> list[tuple[Any, Any] | None]:
        """Returns the type and value of the index for each axis, or None where it is a slice."""
        parts = [(index_kind, key)]
        if isinstance(index_kind, types.BaseTuple):
            parts = list(zip(index_kind, cgutils.unpack_tuple(self.builder, key), strict=True))
        parts = [part for part in parts if part[0] != types.none]
        axes: list[tuple[Any, Any] | None] = []
        for part in parts:
            if isinstance(part[0], types.Array):
                self.builder.refuse("indexing by an array")
            if part[0] == types.ellipsis:
                axes += [None] * (kind.ndim - len(parts) + 1)
            else:
                axes.append(part if isinstance(part[0], types.Integer) else None)
        return axes + [None] * (kind.ndim - len(axes))

    def _watch_slice(self, kinds: Any, values: Any, bits: Any) -> None:
        context, builder, kind, array = self.context, self.builder, kinds[0], values[0]
        if kinds[1] != types.ellipsis:
            sliced = context.typing_context.resolve_function_type(operator.getitem, kinds, {})
            kind = sliced.return_type
            array = context.get_function(operator.getitem, sliced)(builder, values)
        view = self._parts(kind, array)
        with cgutils.loop_nest(builder, cgutils.unpack_tuple(builder, view.shape), WORD) as index:
            pointer = cgutils.get_item_pointer(context, builder, kind, view, index)
            builder.watch(pointer, WRITE, bits)

    def _watch_field(self, record: Any, name: Any, stored: Any = None) -> None:
        kind = self.typeof(record.name)
        if not isinstance(kind, types.Record) or name not in kind.fields:
            return
        if isinstance(field := kind.typeof(name), _PLAIN):
            place = self.loadvar(record.name), kind.offset(name), self.context.get_data_type(field)
            pointer = cgutils.get_record_member(self.builder, *place)
            self.builder.array_name = _written_name(record)
            self.builder.watch(pointer, WRITE if stored else READ, self._bits(stored, field))

    def _bits(self, stored: Any, kind: Any) -> Any:
        """Returns a number as it will lie in memory, or None for anything else."""
        if stored and isinstance(kind, _PLAIN) and isinstance(self.typeof(stored.name), _PLAIN):
            return self.context.get_value_as_data(self.builder, kind, self._load_as(stored, kind))
        return None

    def _load_as(self, variable: Any, kind: Any) -> Any:
        value = self.loadvar(variable.name)
        return self.context.cast(self.builder, value, self.typeof(variable.name), kind)

    def _parts(self, kind: Any, array: Any) -> Any:
        return self.context.make_array(kind)(self.context, self.builder, array)


def _written_name(variable: Any) -> str:
    """Returns a variable's name in the source, or nothing for an intermediate value."""
    name: str = variable.name.partition(".")[0]
    return name if name.isidentifier() else ""

"""Finds the arrays in a pickle, without importing or calling anything that the pickle names.

Every class and function that a pickle asks for is replaced by a subclass of `Pickled`, which only
keeps what it is given. The arrays are then read from those records, by the known layouts of NumPy's
and torch's pickles. Neither library's own unpickling runs, and torch is not imported.
"""

import io
import pickle
import pickletools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.core.errors import InputError
from workbench.formats.blame import brief
from workbench.formats.contents import NO_VALUES, TEXT, Contents, unused_name
from workbench.formats.elements import FLOAT8, Element
from workbench.formats.limits import (
    MAX_AXES,
    MAX_NAMES,
    MAX_NESTING,
    require_at_most,
    require_unpackable,
)
from workbench.formats.stored import Array, Stored, concatenated, in_file, in_memory

MAX_INSTRUCTIONS = 30_000_000
MAX_ENTRIES = 50 * MAX_NAMES
_MOST_NAMED_ITEMS = 100  # The items of a longer sequence of objects are joined.
_LONGEST_SETTING = 8

# Functions that return a class, of which the pickle may go on to make instances.
_CLASS_MAKERS = ("getattr", "_make_skeleton_class", "_create_type", "_create_namedtuple")
_CONTAINERS = ("OrderedDict", "defaultdict", "Counter", "deque")
# Attributes that only hold an object's parts, in torch's modules, TensorDict and OmegaConf.
_UNNAMED = ("_modules", "_parameters", "_buffers", "_tensordict", "_content", "_val")
# Functions that make a tensor from the one in their first argument.
_WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_nested_tensor",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
)
_STORAGE_TYPES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
    "untyped": "uint8",
    "complexfloat": "complex64",
    "complexdouble": "complex128",
}
# What is raised where a pickle holds something else than its layout calls for.
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError)


# Loading


class Pickled:
    """What a pickle gave to one of the classes or functions that it names."""

    kind = ""
    """The full name of that class or function, such as `argparse.Namespace`."""
    args: tuple[Any, ...]
    items: list[Any]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if _last_name(cls) in _CLASS_MAKERS:
            return _stand_in(next((name for name in args if isinstance(name, str)), "object"))
        self = super().__new__(cls)
        self.args, self.items, self.entries = args, [], kwargs
        return self

    def __call__(self, /, *args: Any) -> Any:
        return type(self)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, items: list[Any]) -> None:
        self.items += items


def _stand_in(kind: str) -> type[Pickled]:
    return type("Pickled", (Pickled,), {"kind": kind[:200]})


def _last_name(node: Any) -> str:
    """Returns `Namespace` for a stand-in of `argparse.Namespace`, and nothing for plain data."""
    return str(getattr(node, "kind", "")).rpartition(".")[2]


@dataclass(eq=False)
class Storage:
    """The memory behind torch's tensors, which torch saves apart from the pickle."""

    element: Element
    big_endian: bool = False
    content: Array | None = None
    """Its bytes, once they have been found."""
    place: tuple[Path, int] | None = None
    """The file and offset of those bytes, if they lie uncompressed in a file."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, storages: dict[str, Storage]) -> None:
        super().__init__(file, encoding="latin-1")
        self._storages = storages
        self._classes: dict[tuple[str, str], type[Pickled]] = {}

    def find_class(self, module: str, name: str) -> type[Pickled]:
        if (module, name) not in self._classes:
            require_at_most(len(self._classes), MAX_NAMES, "its pickle names at least {} classes")
            self._classes[module, name] = _stand_in(f"{module}.{name}")
        return self._classes[module, name]

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # The old format keeps a class's source text beside its name.
            return saved[1]
        if not isinstance(saved[2], str):
            raise pickle.UnpicklingError("a storage has no key")
        name = _last_name(saved[1]).removesuffix("Storage").lower()
        element = _torch_element(_STORAGE_TYPES.get(name, name))
        return self._storages.setdefault(saved[2], Storage(element))


def load(file: Any, storages: dict[str, Storage] | None = None) -> Any:
    """Reads the next pickle as plain data and `Pickled` records. `file` is in memory, or mapped.

    `storages` gets each of torch's storages that it refers to, by key and still without content.
    """
    start = file.tell()
    try:
        # The unpickler allocates whatever a length or an index asks for, so those are read first.
        for count, (instruction, argument, _) in enumerate(pickletools.genops(file)):
            if count > MAX_INSTRUCTIONS:
                require_at_most(count, MAX_INSTRUCTIONS, "its pickle has at least {} instructions")
            name = instruction.name
            if name.startswith("EXT") or (name.endswith("PUT") and (argument or 0) > count):
                raise pickle.UnpicklingError(f"{name} {argument} refers to nothing")
        file.seek(start)
        return _Unpickler(file, {} if storages is None else storages).load()
    except InputError:
        raise
    except (pickle.UnpicklingError, EOFError, DeprecationWarning, *_MALFORMED) as error:
        raise _corrupt(error) from error


def _corrupt(error: Exception) -> InputError:
    return InputError(f"its pickle is corrupt or cut off ({brief(error)}).")


def load_old_torch(file: Any, content: Array) -> Any:
    """Reads torch's format from before 1.6: five pickles, and then each storage after its length.

    `content` is all the bytes of `file`.
    """
    storages: dict[str, Storage] = {}
    *_, saved, keys = (load(file, storages) for _ in range(5))
    if not (isinstance(keys, list) and all(isinstance(k, str) and k in storages for k in keys)):
        raise InputError("its list of storages is corrupt.")
    end = file.tell()
    for storage in map(storages.__getitem__, keys):
        start, count = end + 8, int.from_bytes(content[end : end + 8].tobytes(), "little")
        end = start + count * max(storage.element.width, 1)
        if end > len(content):
            raise InputError("it is cut off or corrupt: a tensor's values end early.")
        storage.content = content[start:end]
    return saved


# One array


def _torch_element(name: str) -> Element:
    """Returns the element for one of torch's dtypes. A quantised one is read as its integers."""
    if name in FLOAT8:
        return Element(name, np.dtype(np.uint8))
    if name in ("qint8", "quint8", "qint32"):
        return Element(name, np.dtype(name[1:]))
    if re.fullmatch(r"bool|bfloat16|float(16|32|64)|complex(64|128)|u?int(8|16|32|64)", name):
        return Element.named(name)
    return Element(name, np.dtype("V0"))  # Such as several numbers to a byte.


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, element: Element) -> Stored:
    require_at_most(len(shape), MAX_AXES, "a tensor has {} axes")
    if storage.content is None:
        raise InputError("it is corrupt: a tensor's values are missing.")
    if element.name == "complex32":  # NumPy has none, so its two halves are widened as they come.
        pairs = _tensor(storage, offset, shape, strides, Element.named("uint32"))
        half = pairs.element.storage.str[0] + "f2"

        def widened(start: int, stop: int) -> Array:
            return np.asarray(pairs.read(start, stop).view(half), np.float32).view(np.complex64)

        return replace(pairs, element=Element(element.name, np.dtype(np.complex64)), read=widened)
    if storage.big_endian:
        element = replace(element, storage=element.storage.newbyteorder(">"))
    if not (element.width and all(shape)):
        shape = np.broadcast_to(0, shape).shape  # This refuses what is no shape.
        return Stored(shape, element, lambda *_: np.empty(0, element.storage))
    start, steps = int(offset) * element.width, [int(stride) * element.width for stride in strides]
    if min([start, *steps]) < 0 or not len(storage.content):
        raise ValueError("a tensor lies outside its storage")
    array: Array = np.ndarray(shape, element.storage, storage.content, start, steps)
    require_unpackable(array.size, 4 * len(storage.content))  # A stride may be 0.
    column_major = array.flags.f_contiguous and not array.flags.c_contiguous
    if storage.place and array.flags.forc:
        path, first = storage.place
        return in_file(path, first + start, array.shape, element, column_major)
    flat = array.ravel("K") if array.flags.forc else array.flat
    return Stored(array.shape, element, lambda start, stop: flat[start:stop], column_major)


def _bytes(content: Any) -> Any:
    """Protocol 2 writes bytes as a call that encodes a text, and Python 2 wrote them as text."""
    if isinstance(content, Pickled):
        if content.state is None:  # Kept, since many arrays may share it.
            content.state = content.args[0].encode("latin-1") if content.args else b""
        return content.state
    return content.encode("latin-1") if isinstance(content, str) else content


def _numbers(dtype: Any, content: Any) -> Array | None:
    """Returns the values in a NumPy array's bytes, or None if they are text, dates or records."""
    if _last_name(dtype) != "dtype" or not re.fullmatch(r"[biufc]\d+", str(dtype.args[0])):
        return None
    return np.frombuffer(_bytes(content), np.dtype(dtype.args[0]).newbyteorder(dtype.state[1]))


def _is_array_state(node: Any) -> bool:
    """Whether it is NumPy's (version, shape, dtype, column-major, content), which JAX saves too."""
    return type(node) is tuple and len(node) == 5 and _last_name(node[2]).lower().endswith("dtype")


def _is_numbers(node: Any) -> bool:
    """Whether it is a number, or a flat list of numbers."""
    items = node if isinstance(node, list | tuple) else [node]
    return all(isinstance(item, int | float) or _is_scalar(item) for item in items)


def _is_scalar(node: Any) -> bool:
    return (
        isinstance(node, Pickled)
        and node.kind.endswith("multiarray.scalar")
        and _numbers(*node.args) is not None
    )


def _number(node: Any) -> Any:
    values = _numbers(*node.args) if isinstance(node, Pickled) else None
    return node if values is None else values[0]


# All the arrays


class _Place(NamedTuple):
    """Where in the pickle something lies."""

    path: tuple[str, ...]
    depth: int = 0
    owner: str | None = None
    """The kind of the nearest object around it. Empty within an array of objects, or a deque."""
    rows: int = 0
    """The length of the long sequence around it, whose items share their names."""

    def inside(self, key: str | None = None, **changes: Any) -> "_Place":
        path = self.path if key is None else (*self.path, key)
        return self._replace(path=path, depth=self.depth + 1, **changes)


def add_arrays(contents: Contents, tree: Any, top_name: str, packed_bytes: int) -> None:
    """Adds the arrays in what `load` returned, and lists the rest as unread.

    `top_name` names one that has no key. Many may share one memory, so their sizes are held
    against the `packed_bytes` that they came from.
    """
    collector = _Collector(contents, top_name)
    try:
        collector.visit(tree, _Place(()))
    except InputError:
        raise
    except _MALFORMED as error:
        raise _corrupt(error) from error
    require_unpackable(collector.values, 4 * packed_bytes)
    collector.join_rows()


class _Collector:
    """Walks a loaded pickle, through containers and the attributes of any object."""

    def __init__(self, contents: Contents, top_name: str) -> None:
        self._contents, self._top_name = contents, top_name
        self._visits = self._entries = 0
        self.values = 0
        """How many have been found, in all the arrays."""
        self._seen: dict[int, Any] = {}
        self._rows: dict[tuple[str, Element, int], list[Stored]] = {}

    def visit(self, node: Any, at: _Place) -> None:
        self._visits += 1  # A pickle can name one list a billion times.
        if self._visits > 2 * MAX_INSTRUCTIONS:
            require_at_most(
                self._visits, 2 * MAX_INSTRUCTIONS, "its objects have at least {} parts"
            )
        if at.owner is None:
            self._entries += 1
            require_at_most(self._entries, MAX_ENTRIES, "it holds at least {} entries")
            require_at_most(at.depth, MAX_NESTING, "it is nested at least {} levels deep")
        elif at.depth > MAX_NESTING:
            self._contents.unread[self._name(at)] = "nested too deeply"
            return
        if isinstance(node, Stored):
            self._add(node, at)
        elif _is_array_state(node):
            self._visit_array(node[1], node[2], node[3], node[4], at)
        elif isinstance(node, list | tuple | dict) and not self._is_new(node, at):
            return
        elif _is_numbers(node):
            self._visit_numbers(node, at)
        elif isinstance(node, list | tuple):
            self._visit_items(node, at)
        elif isinstance(node, dict):
            self._visit_entries(node, at)
        elif isinstance(node, Storage):
            count = 0 if node.content is None else len(node.content) // max(node.element.width, 1)
            self._add(_tensor(node, 0, (count,), (1,), node.element), at)
        elif isinstance(node, Pickled):
            self._visit_call(node, at)
        elif isinstance(node, str | bytes | bytearray):
            self._skip(at, TEXT)
        elif node is not None:
            self._skip(at, f"of type {getattr(node, 'kind', type(node).__name__)}")

    def _is_new(self, node: Any, at: _Place) -> bool:
        """Objects refer to each other in circles, so what lies within one is visited once."""
        if at.owner is None:
            return True
        is_new = id(node) not in self._seen
        self._seen[id(node)] = node  # Kept, so that its id is not used again.
        return is_new

    def _visit_numbers(self, node: Any, at: _Place, shape: Any = None) -> None:
        is_list = isinstance(node, list | tuple)
        array = np.asarray([*map(_number, node)] if is_list else _number(node))
        array = array if shape is None else array.reshape(shape)
        is_setting = not at.rows and array.size <= _LONGEST_SETTING
        if array.dtype == object:
            self._skip(at, "a whole number of over 64 bits")
        elif at.owner and is_setting:
            # An object's settings are not judged, since NaN may mean unset. They may give a
            # rollout's γ, though a scheduler's gamma is another matter.
            if not (is_list or at.owner.startswith("torch.")):
                self._contents.settings[self._name(at)] = array
        elif array.size:
            self._add(in_memory(array, from_text=True), at)

    def _visit_items(self, items: Any, at: _Place) -> None:
        if len(items) > _MOST_NAMED_ITEMS and (at.owner is not None or _is_object(items[0])):
            at = at.inside(owner=at.owner or "", rows=at.rows or len(items))
            for item in items:
                self.visit(item, at)
        else:
            for number, item in enumerate(items):
                self.visit(item, at.inside(str(number)))

    def _visit_entries(self, entries: dict[Any, Any], at: _Place) -> None:
        for number, (key, value) in enumerate(entries.items()):
            key = _number(key) if _is_scalar(key) else key
            parts = key if isinstance(key, tuple) else (key,)
            is_plain = all(isinstance(part, str | int | float | np.number) for part in parts)
            name = str(key if is_plain else number)  # An optimiser's keys are tensors.
            self.visit(value, at.inside(None if at.owner and name in _UNNAMED else name))

    def _visit_array(
        self, shape: Any, dtype: Any, column_major: bool, content: Any, at: _Place
    ) -> None:
        require_at_most(len(shape), MAX_AXES, "an array has {} axes")
        if isinstance(content, list):  # An array of objects.
            found, within = self.values, at.inside(owner=at.owner or "")
            if len(shape) > 1 and _is_numbers(content):
                self._visit_numbers(content, within, shape)
            else:
                self.visit(content if shape else content[0], within)
            if self.values == found:
                self._skip(at, "an array of objects without numbers")
            elif any(item is None for item in content):
                self._skip(at, "an array of objects, of which only the numbers were read")
        elif (values := _numbers(dtype, content)) is None:
            self._skip(at, "a NumPy array of text or records")
        else:
            shape, element = values.reshape(shape).shape, Element.of(values.dtype)
            stored = Stored(shape, element, lambda start, stop: values[start:stop], column_major)
            self._add(stored, at)

    def _visit_call(self, node: Pickled, at: _Place) -> None:
        kind, name, args = node.kind, _last_name(node), node.args
        if kind.startswith("numpy.") and _is_array_state(node.state):
            self.visit(node.state, at)
        elif kind.startswith("numpy.") and name == "_frombuffer":
            self._visit_array(args[2], args[1], args[3] == "F", args[0], at)
        elif kind == "torch._tensor._rebuild_from_type_v2":
            self._visit_subclass(node, at)
        elif kind.startswith("torch.") and (parts := _tensor_parts(node)) is not None:
            for key, part in parts.items():
                self.visit(part, at.inside(key))
        elif name == "_rebuild_meta_tensor_no_storage":
            self._skip(at, NO_VALUES)
        elif kind.startswith("collections.") and name in _CONTAINERS:
            if self._is_new(node, at):
                # Python 2, and other writers than Python's, give the items as an argument.
                given = args[0] if args and isinstance(args[0], list | dict) else []
                given = dict(given) if name == "OrderedDict" else given
                owner = (at.owner or "") if name == "deque" else at.owner
                self.visit(node.entries or node.items or given, at._replace(owner=owner))
        elif kind == "_codecs.encode":
            self._skip(at, TEXT)
        else:
            self._visit_object(node, at)

    def _visit_subclass(self, node: Pickled, at: _Place) -> None:
        """A subclass has values of its own, or wraps other tensors, as DTensor does its shard."""
        function, subclass, args, state = node.args
        if _last_name(function) == "_rebuild_wrapper_subclass":
            wrapper = subclass()
            wrapper.state = state
            self._visit_object(wrapper, at)
        else:
            self.visit(function(*args), at.inside())
            self.visit(state, at.inside(owner=subclass.kind))

    def _visit_object(self, node: Pickled, at: _Place) -> None:
        found, within = self.values, at.inside(owner=node.kind or "object")
        # In a table of pandas, NaN is how a missing cell is stored.
        if self._is_new(node, within) and not node.kind.startswith("pandas."):
            # With __slots__, the state is a pair of dictionaries.
            is_pair = type(node.state) is tuple and len(node.state) == 2
            is_pair = is_pair and isinstance(node.state[1], dict)
            for state in node.state if is_pair else [node.state]:
                self.visit(state, within)
            # Some dictionaries keep each entry as an attribute too.
            attributes = node.state if isinstance(node.state, dict) else {}
            self.visit({k: v for k, v in node.entries.items() if k not in attributes}, within)
            self.visit(node.items, within)
            if len(node.args) == 1:
                self.visit(node.args[0], within)
            else:  # Not as one list of numbers: each may be a field of a named tuple.
                self._visit_items(node.args, within)
        if not at.owner:
            read = ", of which only the arrays were read" * (self.values > found)
            self._contents.unread[self._name(at)] = f"a pickled {node.kind}{read}"

    def _name(self, at: _Place) -> str:
        return "/".join(at.path) or self._top_name

    def _skip(self, at: _Place, why: str) -> None:
        if not at.owner:  # Otherwise the object around it is listed.
            self._contents.unread.setdefault(self._name(at), why)
            require_at_most(len(self._contents.unread), MAX_ENTRIES, "it holds at least {} entries")

    def _add(self, array: Stored, at: _Place) -> None:
        arrays = self._contents.arrays
        self.values += array.size
        if at.rows:
            self._rows.setdefault((self._name(at), array.element, at.rows), []).append(array)
        else:
            arrays[unused_name(self._name(at), arrays)] = array
        require_at_most(len(arrays) + len(self._rows), MAX_NAMES, "it holds at least {} arrays")

    def join_rows(self) -> None:
        """Stacks what a long sequence's items have alike. The rest goes end to end, as `name/*`."""
        arrays = self._contents.arrays
        for (name, _, rows), parts in self._rows.items():
            joined, shape = concatenated(parts), parts[0].shape
            if len(parts) == rows and all(p.shape == shape and not p.column_major for p in parts):
                arrays[unused_name(name, arrays)] = replace(joined, shape=(rows, *shape))
            else:
                arrays[unused_name(f"{name}/*", arrays)] = joined


def _is_object(node: Any) -> bool:
    """Whether it is a record of something other than an array or a plain container."""
    return isinstance(node, Pickled) and not node.kind.startswith(
        ("torch._", "numpy.", "collections.")
    )


def _tensor_parts(node: Pickled) -> dict[str | None, Any] | None:
    """Returns a tensor's values, and its scales if it is quantised. None if it is no tensor."""
    name, args = _last_name(node), node.args
    if name in _WRAPPERS:
        return {None: args[0]}
    if name == "_rebuild_sparse_tensor":  # Its values come just before its shape.
        return {None: args[1][1 if args[0].args[0] == "torch.sparse_coo" else 2]}
    if name == "_load_from_bytes":  # A storage that plain pickle saved, in torch's old format.
        return {None: _storage(node)}
    if not re.fullmatch(r"_rebuild_(qtensor|tensor(_v[23])?)", name):
        return None
    storage = _storage(args[0])
    element = _torch_element(_last_name(args[6])) if name.endswith("v3") else storage.element
    tensor = _tensor(storage, args[1], args[2], args[3], element)
    return {None: tensor, "scale": args[4][1]} if name == "_rebuild_qtensor" else {None: tensor}


def _storage(node: Any) -> Any:
    if _last_name(node) != "_load_from_bytes":
        return node
    if node.state is None:  # Kept, since many tensors may share it.
        content = _bytes(node.args[0])
        node.state = load_old_torch(io.BytesIO(content), np.frombuffer(content, np.uint8))
    return node.state

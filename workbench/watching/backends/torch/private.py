"""Every private name of torch that the watcher uses. No other module may name one.

Each is looked up once, under the feature that needs it. If a release of torch lacks one, that
feature is switched off and the report says what was not checked; the script runs on.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache, reduce
from operator import attrgetter, methodcaller, or_
from pkgutil import resolve_name
from types import BuiltinFunctionType, CodeType
from typing import Any, NamedTuple

import torch


class Feature(Enum):
    """A part of the watcher that stands or falls as a whole. The value says what it does."""

    BASICS = "reading losses, gradients and weights"
    BACKWARD = "following backward passes"
    TRACING = "tracing operations"
    COMPILER = "following torch.compile"
    SHARDS = "reading DTensors"
    CLIPPING = "following the clipping of gradients"
    PROFILES = "finding what is slow"


_missing: dict[Feature, list[str]] = {}


def lacks(feature: Feature) -> str:
    """Says which of the feature's names this torch does not have. Empty if it has them all."""
    if feature not in _missing:
        return ""
    names = ", ".join(dict.fromkeys(_missing[feature]))
    return f"torch {torch.__version__} has no {names}, which the watcher needs for {feature.value}"


def _find(feature: Feature, path: str) -> Any:
    """The object at `module:attribute.attribute`, or None."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        _missing.setdefault(feature, []).append(path.replace(":", "."))
        return None


def _probe(feature: Feature, example: object, name: str) -> None:
    if not hasattr(example, name):
        owner = example if isinstance(example, type) else type(example)
        _missing.setdefault(feature, []).append(f"{owner.__name__}.{name}")


def _attribute(feature: Feature, example: object, name: str) -> Callable[[Any], Any]:
    """A function that reads this attribute of objects like the example."""
    _probe(feature, example, name)
    return attrgetter(name)


def _method(feature: Feature, example: object, name: str) -> Callable[[Any], Any]:
    _probe(feature, example, name)
    return methodcaller(name)


def _keys(*names: str) -> list[Any]:
    return [_find(_BASICS, f"torch._C:DispatchKey.{name}") for name in names]


_BASICS, _BACKWARD, _TRACING, _COMPILER, _SHARDS, _CLIPPING, _PROFILES = Feature

# Tensors
has_storage = _find(_BASICS, "torch._C:_has_storage")
is_zero_tensor = _find(_BASICS, "torch:Tensor._is_zerotensor")
sparse_values = _find(_BASICS, "torch:Tensor._values")
stored_values = _find(_BASICS, "torch:Tensor._nnz")
MKLDNN = _find(_BASICS, "torch:_mkldnn")
storage_id = _attribute(_BASICS, torch.UntypedStorage, "_cdata")
storage_from_weak = _find(_BASICS, "torch:UntypedStorage._new_with_weak_ptr")
version = _attribute(_BASICS, torch.Tensor, "_version")
flatten = _find(_BASICS, "torch._C:_nn.flatten_dense_tensors")
norms = _find(_BASICS, "torch:_foreach_norm")
copy_each = _find(_BASICS, "torch:_foreach_copy_")

# Keeping the watcher's own operations unseen
_key_set = _find(_BASICS, "torch._C:DispatchKeySet")
_MODE_KEYS = _keys("Python", "PythonTLSSnapshot")
_AUTOCAST_KEYS = _keys("AutocastCPU", "AutocastCUDA")
OBSERVERS = None if _missing else reduce(or_, map(_key_set, _MODE_KEYS + _AUTOCAST_KEYS))
exclude_keys = _find(_BASICS, "torch._C:_ExcludeDispatchKeyGuard")
set_grad_enabled = _find(_BASICS, "torch._C:_set_grad_enabled")
without_torch_function = _find(_BASICS, "torch._C:DisableTorchFunction")
set_compiler = _find(_COMPILER, "torch._C:_dynamo.eval_frame.set_eval_frame") or (lambda _: None)
"""Sets what dynamo does with this thread's frames, and returns what it did before."""
_dispatch_keys = _find(_BASICS, "torch._C:_dispatch_keys")
in_functorch = _find(_BASICS, "torch._C:_are_functorch_transforms_active")
_is_batched = _find(_BASICS, "torch._C:_functorch.is_batchedtensor")
_batch_axis = _find(_BASICS, "torch._C:_functorch.maybe_get_bdim")
_unwrapped = _find(_BASICS, "torch._C:_functorch.get_unwrapped")
graph_task = _find(_BASICS, "torch._C:_current_graph_task_id")


def whole_batch(tensor: torch.Tensor) -> torch.Tensor | None:
    """Inside `vmap`: all that the tensor stands for, if the mapped axis is its first."""
    return _unwrapped(tensor) if _is_batched(tensor) and _batch_axis(tensor) == 0 else None


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass with a `__torch_dispatch__`."""
    return bool(_dispatch_keys(tensor).has(_MODE_KEYS[0]))


# Modules. The public forms run the script's own overrides, and make copies of these tables.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
_module = torch.nn.Module()
own_parameters = _attribute(_BASICS, _module, PARAMETERS)
own_buffers = _attribute(_BASICS, _module, BUFFERS)
own_children = _attribute(_BASICS, _module, CHILDREN)
unsaved_buffers = _attribute(_BASICS, _module, "_non_persistent_buffers_set")
STATE_VERSIONS = "_metadata"
"""An attribute of a state dictionary, which `load_state_dict` reads if it is there."""
NormLayer = _find(_BASICS, "torch.nn.modules.batchnorm:_NormBase")
del _module


def keywords_of_call() -> dict[str, Any]:
    """For a forward hook on all modules, which before torch 2.6 cannot ask for the keywords."""
    keywords: dict[str, Any] = sys._getframe(2).f_locals.get("kwargs", {})
    return keywords


# Optimisers
_STEP_HOOKS = [
    _find(_BASICS, f"torch.optim.optimizer:_global_optimizer_{when}_hooks")
    for when in ("pre", "post")
]


def count_step_hooks(optimiser: Any) -> int:
    """Its own, and those on all optimisers."""
    own = [getattr(optimiser, f"_optimizer_step_{when}_hooks", ()) for when in ("pre", "post")]
    return sum(map(len, _STEP_HOOKS + own))


# Both `backward` and `grad` go through this function of `torch.autograd`.
RUN_BACKWARD = "_engine_run_backward"
_find(_BACKWARD, f"torch.autograd:{RUN_BACKWARD}")


class _Decorated:
    """Has the function inside a decorator as its attribute `function`, which may be replaced."""

    def __init__(self, cell: Any) -> None:
        vars(self).update(cell=cell, function=cell.cell_contents)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = vars(self)["cell"].cell_contents = value


def clip_by_norm() -> tuple[Any, str] | None:
    """The owner and name of a function that `clip_grad_norm_` calls, however it was imported."""
    module = torch.nn.utils.clip_grad
    if hasattr(module, name := "_clip_grads_with_norm_"):  # From torch 2.6 on
        return module, name
    cells = _find(_CLIPPING, f"{module.__name__}:clip_grad_norm_.__closure__")
    return (_Decorated(cells[0]), "function") if cells else None


# The dispatch mode
_MODES = "torch.utils._python_dispatch"
_Mode: Any = _find(_TRACING, f"{_MODES}:TorchDispatchMode") or object
mode_stack = _find(_TRACING, f"{_MODES}:_get_current_dispatch_mode_stack")
push_mode = _find(_TRACING, f"{_MODES}:_push_mode")
pop_mode = _find(_TRACING, f"{_MODES}:_pop_mode")
count_modes = _find(_TRACING, "torch._C:_len_torch_dispatch_stack")
_include_key = _find(_TRACING, "torch._C:_dispatch_tls_set_dispatch_key_included")
next_node_number = _find(_TRACING, "torch._C:_autograd._get_sequence_nr")
node_number = _method(_TRACING, _find(_TRACING, "torch._C:_FunctionBase"), "_sequence_nr")
MODULE_CALL = _find(_TRACING, "torch.nn:Module._call_impl.__code__")
MODULE_CALLS = ("_call_impl", "_wrapped_call_impl")
"""The functions that a call of a module goes through."""
_Overload = _find(_TRACING, "torch._ops:OpOverload")
_probe(_TRACING, torch.ops.aten.add.Tensor, "_schema")
_probe(_TRACING, torch.ops.aten.add.Tensor, "_op")


class DispatchMode(_Mode):  # type: ignore[misc]
    """A dispatch mode under which torch.compile goes on compiling."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its wrapper costs a third of an operation; see compiler.py.


def schema_of(operator: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(operator, "_schema", None)


def fastest_form(operator: Any) -> Any:
    """The operator without its wrapper in Python."""
    return operator._op if type(operator) is _Overload else operator


def restore_mode_keys() -> None:
    """Leaving inference mode restores the keys of its start, though the trace may have switched."""
    stacked = count_modes() > 0
    for key in _MODE_KEYS:
        _include_key(key, stacked)


# DTensors, whose module is loaded only by scripts that use them


_DTENSOR_HOMES = ("torch.distributed.tensor", "torch.distributed._tensor")
_FSDP_HOMES = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")


def _loaded(name: str, homes: tuple[str, ...]) -> Any:
    """A class that older releases keep in a private module. Empty if it has not been loaded."""
    for home in homes:
        if found := getattr(sys.modules.get(home), name, None):
            return found
    return ()


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, _loaded("DTensor", _DTENSOR_HOMES))


def is_fully_sharded(module: Any) -> bool:
    """Whether it is under either form of FSDP."""
    names = ("FSDPModule", "FullyShardedDataParallel")
    return any(isinstance(module, _loaded(name, _FSDP_HOMES)) for name in names)


def local_shard(tensor: Any) -> Any:
    """This rank's part of a DTensor; None, which counts as unreadable, if it cannot be had."""
    _probe(_SHARDS, tensor, "_local_tensor")
    _probe(_SHARDS, tensor, "_spec")
    return None if _SHARDS in _missing else tensor._local_tensor


def sharded_like(tensor: Any, shard: torch.Tensor) -> Any:
    """Not `from_local`, which moves the shard back to the mesh's device."""
    return type(tensor)(shard, tensor._spec, requires_grad=False)


# Repeating compiled code
_HigherOrder = _find(_COMPILER, "torch._ops:HigherOrderOperator")
_force_keys = _find(_COMPILER, "torch._C:_ForceDispatchKeyGuard")
_included_keys = _find(_COMPILER, "torch._C:_dispatch_tls_local_include_set")
_excluded_keys = _find(_COMPILER, "torch._C:_dispatch_tls_local_exclude_set")
_exclude_key = _find(_COMPILER, "torch._C:_dispatch_tls_set_dispatch_key_excluded")
_count_transforms = _find(_COMPILER, "torch._C:_functorch.get_dynamic_layer_stack_depth")
_undo_transforms = _find(_COMPILER, "torch._C:_functorch.pop_dynamic_layer_stack_and_undo_to_depth")
_run_backward = _find(_COMPILER, f"torch.autograd.graph:{RUN_BACKWARD}")


leaves_of = _find(_COMPILER, "torch.utils._pytree:tree_flatten")
from_leaves = _find(_COMPILER, "torch.utils._pytree:tree_unflatten")


def is_higher_order(operator: Any) -> bool:
    return isinstance(operator, _HigherOrder)


def namespace_of(operator: Any) -> str:
    """As `aten`; empty for a function that is no operator."""
    name = getattr(getattr(operator, "overloadpacket", operator), "_qualified_op_name", "")
    return name.partition("::")[0]


@contextmanager
def own_dispatch() -> Iterator[None]:
    """Lets modes see its body, even if it is unobserved, and ends any transform that it leaves."""
    transforms = _count_transforms()
    try:
        with _force_keys(_included_keys(), _excluded_keys()):
            for key in _MODE_KEYS:
                _exclude_key(key, False)
            try:
                yield
            finally:
                _undo_transforms(transforms)
    finally:
        restore_mode_keys()


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def differentiate(roots: Sequence[Any], gradients: Sequence[Any], inputs: Sequence[Any]) -> None:
    """As `torch.autograd.grad`, but past the watcher's hook."""
    tops, given = tuple(roots), tuple(gradients)
    _run_backward(tops, given, False, False, tuple(inputs), True, accumulate_grad=False)


# torch.compile. Its modules are slow to load, so each is looked into once the script has loaded it.
DYNAMO = "torch._dynamo"
DYNAMO_FRAMES = f"{DYNAMO}.eval_frame"
COMPILERS = ("torch._inductor", f"{DYNAMO}.backends")
"""The packages that capture and replay CUDA graphs for compiled code."""
COMPILED_FUNCTION = "__compiled_fn"
"""How the global name of each compiled graph starts."""
ANY_GLOBAL_HOOK = "_has_any_global_hook"
COMPILES_UNDER_MODES = hasattr(_Mode, "ignore_compile_internals")
"""If not, dynamo's guards fail under a mode, and it compiles each function again and again."""
_tracing_context = _find(_COMPILER, "torch._guards:TracingContext.try_get")


class DynamoParts(NamedTuple):
    """What the watcher hooks in dynamo."""

    output: type
    """Hands a graph to the back end, and then gives the result a global name."""
    frames: Any
    switches: list[str]
    """The functions in the module `frames` that turn the compiler on and off."""


def dynamo_parts() -> DynamoParts | None:
    output = _find(_COMPILER, f"{DYNAMO}.output_graph:OutputGraph")
    for name in ("call_user_compiler", "install_global_unsafe"):
        _probe(_COMPILER, output, name)
    _find(_COMPILER, f"{DYNAMO_FRAMES}:set_eval_frame")
    _find(_COMPILER, f"{DYNAMO}.utils:CleanupManager.instance.refs")
    if _COMPILER in _missing:
        return None
    frames = sys.modules[DYNAMO_FRAMES]
    names = ("set_eval_frame", "_maybe_set_eval_frame")
    return DynamoParts(
        output, frames, [n for n in names if isinstance(vars(frames).get(n), BuiltinFunctionType)]
    )


def is_compiling() -> bool:
    """Whether dynamo is at work in this thread."""
    return _tracing_context() is not None


def compiled_functions() -> list[tuple[CodeType, dict[str, Any], str]]:
    """Each graph that is compiled already: the code that calls it, its globals, and its name."""
    table = sys.modules[f"{DYNAMO}.utils"].CleanupManager.instance
    return [
        (code, hook.scope, hook.name)
        for key, reference in list(table.refs.items())
        if (code := reference()) is not None
        for hook in table.values.get(key, ())
        if hook.name.startswith(COMPILED_FUNCTION) and hook.name in hook.scope
    ]


def compiled_name(graph: Any) -> str | None:
    """The global name of dynamo's graph; empty if this torch keeps none. None for other graphs."""
    is_dynamos = "compile_subgraph_reason" in vars(graph)
    return graph.meta.get("backend_id", "") if is_dynamos else None


def module_at(path: str, scope: dict[str, Any]) -> Any:
    """Evaluates an expression of dynamo's, such as `L['self'].layers.0`, which only looks up."""
    try:
        return eval(_expression(path), scope)
    except Exception:  # The frame may have let go of the variable.
        return None


@cache
def _expression(path: str) -> CodeType:
    return compile(re.sub(r"\.(\d+)", rf".{CHILDREN}['\1']", path), "<string>", "eval")


def compiled_graphs() -> int:
    """How many graphs this process has compiled."""
    counters = getattr(sys.modules.get(f"{DYNAMO}.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def compiler_setter() -> Callable[[Any], Any] | None:
    """For the releases that cannot skip a function's callees: what turns dynamo on and off."""
    frames = torch._C._dynamo.eval_frame
    return None if hasattr(frames, "set_code_exec_strategy") else frames.set_eval_frame


def never_compile(codes: list[CodeType], with_callees: bool) -> None:
    """Older releases cannot skip a function's callees."""
    if skip := getattr(torch._C._dynamo.eval_frame, "skip_code", None):
        for code in codes:
            skip(code)
        return
    names = ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    found = [_find(_COMPILER, f"torch._C:_dynamo.eval_frame.{name}") for name in names]
    if None not in found:
        set_strategy, strategy, action = found
        for code in codes:
            set_strategy(
                code, strategy(action.SKIP, action.SKIP if with_callees else action.DEFAULT)
            )


# The findings of `workbench profile`
_push_function_mode = _find(_PROFILES, "torch._C:_push_on_torch_function_stack")
_pop_function_mode = _find(_PROFILES, "torch._C:_pop_torch_function_stack")
_count_function_modes = _find(_PROFILES, "torch._C:_len_torch_function_stack")
_mode_at = _find(_PROFILES, "torch._C:_get_dispatch_stack_at")
_devices = _find(_PROFILES, "torch.utils._device:")
DYNAMO_COMPILES = f"{DYNAMO}.convert_frame"
COMPILE_FRAME = "_compile"
RECOMPILE_REASONS = tuple(f"get_and_maybe_log_recompilation_reason{s}" for s in ("s", ""))
"""A release has one of these in `DYNAMO_COMPILES`. Its second argument is the frame."""


def place_function_mode(mode: Any, on: bool) -> bool:
    """Puts it beneath the script's modes, which pop the top one. Returns whether it was on."""
    stack = [_pop_function_mode() for _ in range(_count_function_modes())][::-1]
    modes = [each for each in stack if each is not mode]
    was_on = len(modes) < len(stack)
    if on:  # After torch 2.4, the mode of `set_default_device` must be the lowest.
        modes.insert(has_default_device() and hasattr(_devices, "_len_torch_function_stack"), mode)
    for each in modes:
        _push_function_mode(each)
    return was_on


def place_mode(mode: Any, on: bool) -> None:
    """Puts a dispatch mode on, unless there is another; or takes it from beneath any others."""
    modes = mode_stack()
    if on and not modes:
        push_mode(mode)
    elif not on and mode in modes:
        for each in reversed([pop_mode() for _ in modes[modes.index(mode) :]][:-1]):
            push_mode(each)


def lift_mode(mode: Any) -> bool:
    """Takes a dispatch mode off if it is the only one, and says whether it did."""
    return count_modes() == 1 and _mode_at(0) is mode and pop_mode() is mode


def has_default_device() -> bool:
    return getattr(_devices, "CURRENT_DEVICE", None) is not None


def recompile_settings() -> tuple[int, bool]:
    """How often dynamo compiles a function, and whether it makes a size that changes dynamic."""
    config = sys.modules[f"{DYNAMO}.config"]
    limit = getattr(config, "recompile_limit", None) or config.cache_size_limit
    return limit, config.automatic_dynamic_shapes

"""Generates the code around a kernel: its loop over a tile, and each backend's entry point."""

from workbench.cuda.gpu_layout import gpu_layout
from workbench.cuda.signature import C_TYPES, Array, Draws, Kernel, Parameter, Rows, Scalar

ENTRY = "wb_entry"


def gpu_source(kernel: Kernel) -> str:
    """The source for NVRTC. Any grid covers all items, and a block's threads take equal turns."""
    guard = (
        f"wb::report(wb_control, wb_guard(wb_item, 1, {kernel.parameters[0].name}));"
        if kernel.guard
        else ""
    )
    generator = "wb::generator_of(wb_control)" if kernel.draws else "{}"
    finish = f"wb::finish<{int(kernel.draws)}, {int(kernel.can_fault)}>(wb_control, wb_count);"
    layout = gpu_layout(kernel)
    team, tile = layout.team, layout.tile
    size = f"int(wb_count - wb_item < {tile} ? wb_count - wb_item : {tile})" if tile > 1 else "1"
    return f"""#define WB_WARP_PER_ITEM {int(kernel.warp_per_item)}
#define WB_BLOCK {layout.block}
#define WB_STAGED_ITEMS {tile * layout.is_staged}
{_shared_source(kernel, layout.is_staged)}
extern "C" __global__ void {ENTRY}(wb::Index wb_count, wb::Control* wb_control,
        {_declarations(kernel)}) {{
    const wb::Generator wb_generator = {generator};
    WB_EACH_TURN(wb_first, wb_count, blockDim.x / {team} * {tile}) {{
        const wb::Index wb_item = wb_first + threadIdx.x / {team} * {tile};
        if (wb_item < wb_count) {{
            {guard}
            wb::report(wb_control, wb_tile(wb_item, {size}, wb_generator, {_names(kernel)}));
        }}
    }}
    {finish if kernel.needs_control else ""}
}}
"""


def cpu_source(kernel: Kernel) -> str:
    fields = " ".join(f"{_c_type(parameter)} {parameter.name};" for parameter in kernel.parameters)
    guard = (
        f"""const wb::FirstFault refused = wb::for_each_tile(a.wb_count, nullptr,
        [&](wb::Index first, int size) {{
            return wb_guard(first, size, a.{kernel.parameters[0].name});
        }});
    if (refused != wb::NO_FAULT) return refused;"""
        if kernel.guard
        else ""
    )
    generator = "wb::claim_generator(a.wb_control)" if kernel.draws else "{}"
    return f"""{_shared_source(kernel)}
#if {int(bool(kernel.shortcut))} && defined(__AVX2__)
#include "{kernel.shortcut}"
#endif

struct wb_Launch {{
    wb::ParallelFor wb_parallel_for; wb::Index wb_count; wb::Control* wb_control;
    {fields}
}};

WB_EXPORT wb::FirstFault {ENTRY}(const wb_Launch* launch) {{
    const wb_Launch& a = *launch;
    {guard}
    const wb::Generator generator = {generator};
    return wb::for_each_tile(a.wb_count, a.wb_parallel_for, [&](wb::Index first, int size) {{
#ifdef WB_SHORTCUT  // A faster way through most tiles. It says whether it took this one.
        if (WB_SHORTCUT(first, size, generator, {_names(kernel, prefix="a.")})) return wb::NO_FAULT;
#endif
        return wb_tile(first, size, generator, {_names(kernel, prefix="a.")});
    }});
}}
"""


def _shared_source(kernel: Kernel, staged: bool = False) -> str:
    defines = "".join(f"#define {name} {value}\n" for name, value in kernel.defines)
    items = ", ".join(_item(argument) for argument in kernel.arguments)
    stages = "\n    ".join(filter(None, map(_stage, kernel.arguments)))
    call = f"{kernel.function}(wb_first + wb_j, {items})"
    if staged:
        loop = f"return wb::for_each_own(wb_first, wb_size, [&](int wb_j) {{ return {call}; }});"
    else:
        loop = (
            _loop_with_sequel(call, kernel.sequel) if kernel.sequel else _loop(call, kernel.faults)
        )
    source = f"""{defines}#include "portable.cuh"
#line 1 "{kernel.source.name}"
{kernel.read_source()}
#line 1 "generated entry point"
template <class A, class B> struct wb_Same {{ static constexpr bool value = false; }};
template <class A> struct wb_Same<A, A> {{ static constexpr bool value = true; }};
{_signature_check(kernel)}
{_signature_check(kernel.sequel) if kernel.sequel else ""}

WB_TILE wb::FirstFault wb_tile(wb::Index wb_first, int wb_size, wb::Generator wb_generator,
        {_declarations(kernel)}) {{
    {stages}
    {loop}
}}
"""
    if kernel.guard:
        first = kernel.parameters[0]
        source += f"""
WB_TILE wb::FirstFault wb_guard(wb::Index wb_first, int wb_size, {_c_type(first)} {first.name}) {{
    {_loop(f"{kernel.guard}(wb_first + wb_j, {first.name})", faults=True)}
}}
"""
    return source


def _signature_check(kernel: Kernel) -> str:
    result = "wb::Fault" if kernel.faults else "bool" if kernel.sequel else "void"
    types = ", ".join(_item_type(argument) for argument in kernel.arguments)
    return f"""static_assert(
    wb_Same<decltype({kernel.function}), {result}(wb::Index, {types})>::value,
    "{kernel.function} does not have its declared signature");"""


def _loop_with_sequel(call: str, sequel: Kernel) -> str:
    items = ", ".join(
        f"wb::draws_of<{a.words}>(wb_generator, wb_i)" if isinstance(a, Draws) else a.name
        for a in sequel.arguments
    )
    return f"""wb::u8 wb_flags[wb::TILE];
    WB_EACH_ITEM(wb_j, wb_size) wb_flags[wb_j] = {call};
    wb::for_each_flagged(wb_flags, wb_size, [&](int wb_j) {{
        const wb::Index wb_i = wb_first + wb_j;
        {sequel.function}(wb_i, {items});
    }});
    return wb::NO_FAULT;"""


def _loop(call: str, faults: bool) -> str:
    if not faults:
        return f"WB_EACH_ITEM(wb_j, wb_size) {call};\n    return wb::NO_FAULT;"
    return f"""wb::Fault wb_faults[wb::TILE];
    WB_EACH_ITEM(wb_j, wb_size) wb_faults[wb_j] = {call};
    return wb::first_fault(wb_faults, wb_first, wb_size);"""


def _c_type(parameter: Parameter) -> str:
    name = C_TYPES[parameter.dtype]
    if isinstance(parameter, Scalar):
        return name
    return f"{name}*" if isinstance(parameter, Array) and parameter.writes else f"const {name}*"


def _declarations(kernel: Kernel) -> str:
    return ", ".join(
        f"{_c_type(p)} {'' if isinstance(p, Scalar) else '__restrict__ '}{p.name}"
        for p in kernel.parameters
    )


def _names(kernel: Kernel, prefix: str = "") -> str:
    return ", ".join(prefix + parameter.name for parameter in kernel.parameters)


def _item_type(argument: Parameter | Draws) -> str:
    match argument:
        case Draws(words):
            return f"wb::Draws<{words}>"
        case Rows(_, dtype, int(width)):
            return f"wb::Row<{C_TYPES[dtype]}, {width}>"
    return _c_type(argument)


def _stage(argument: Parameter | Draws) -> str:
    match argument:
        case Draws(words):
            return f"const wb::DrawTile<{words}> wb_draws(wb_generator, wb_first, wb_size);"
        case Rows(name, dtype, int(width)):
            tile = f"wb::RowTile<{C_TYPES[dtype]}, {width}>"
            return f"const {tile} wb_{name}({name}, wb_first, wb_size);"
    return ""


def _item(argument: Parameter | Draws) -> str:
    match argument:
        case Draws():
            return "wb_draws[wb_j]"
        case Rows(name, _, int()):
            return f"wb_{name}[wb_j]"
        case Rows(name, _, width):
            return f"{name} + (wb_first + wb_j) * {width}"
    return argument.name

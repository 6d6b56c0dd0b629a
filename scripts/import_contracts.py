"""A contract for `lint-imports`, whose own can forbid libraries but cannot allow only some."""

import sys
from typing import Any

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class OnlyLibraries(Contract):
    """A package imports, even indirectly, only the standard library and the given libraries."""

    source: Any = fields.StringField()
    libraries: Any = fields.SetField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool, **kwargs: Any) -> ContractCheck:
        allowed = {*sys.stdlib_module_names, *self.libraries, self.source.partition(".")[0]}
        reached = graph.find_upstream_modules(self.source, as_package=True)
        chains = [
            chain
            for module in sorted(reached)
            if module.partition(".")[0] not in allowed
            for chain in graph.find_shortest_chains(self.source, module)
        ]
        return ContractCheck(kept=not chains, metadata={"chains": chains})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for chain in check.metadata["chains"]:
            output.print_error(" -> ".join(chain))

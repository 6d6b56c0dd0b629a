"""Finds ranks that draw the same random numbers while they train."""

from collections.abc import Iterator
from typing import Any

from workbench.core.checks import Check
from workbench.core.findings import Finding, Severity, Where

DUPLICATE = Check(
    code="rank.duplicate",
    severities=("error", "warning", "note"),
    commands=("watch",),
    summary="Two ranks draw the same random numbers.",
    explanation="""
        They then collect the same experience, and the second GPU adds nothing. It is an error if
        they share:

        - the seed of a torch generator or a `workbench.Sampler`, at a line that draws again and
          again (a warning for dropout alone);
        - the state of Python's or NumPy's generator, while both draw from it (a note for a
          generator object that moves seldom, as when it only shuffles);
        - the seeds or random first observations of all environments, or of some in other
          positions, as with `seed + rank + i`;
        - their loss at each of the first 64 steps (a warning if they gather each other's tensors).

        They may share a seed for the initial weights, one that is never drawn from, an order of
        shuffling, one draw of which each takes its own slice, noise for the weights, and an
        evaluation environment.
    """,
    bad="torch.manual_seed(seed)",
    good="torch.manual_seed(seed + rank)",
    unchecked="fewer than two ranks were seen to train",
)

RECURRING = 3
_USUALLY = 0.9

Record = dict[str, Any]
Cause = tuple[Severity, str, str, Record]
"""What is shared, in words; the fix; the evidence."""


def same_losses(ours: Record, theirs: Record) -> int:
    """Over how many steps, if they are the same at all of them."""
    pairs = list(zip(ours["losses"], theirs["losses"], strict=False))
    varied = len({one for one, _ in pairs}) >= RECURRING
    return len(pairs) if varied and all(one == other for one, other in pairs) else 0


def judge(ours: Record, theirs: Record, ranks: tuple[int, int]) -> Iterator[Finding]:
    steps = same_losses(ours, theirs)
    causes = [
        *_environments(ours["copies"], theirs["copies"], ranks),
        *_sites(ours["sites"], theirs["sites"], bool(steps)),
        *_generators(ours["generators"], theirs["generators"], bool(steps)),
    ]
    if steps and not causes:
        fix = "Give each rank its own data: add the rank to the seed that makes it, or use a "
        fix += "DistributedSampler."
        if ours["gathers"]:
            fix += " If each is meant to learn from all that they gather, ignore this."
        causes = [("warning" if ours["gathers"] else "error", "learn from the same data", fix, {})]
    effect = f" Their losses are identical at all {steps} steps compared." if steps else ""
    for severity, words, fix, evidence in causes:
        place = evidence.pop("place", {})
        where = Where(place.get("file"), place.get("line"), evidence.pop("step", 0))
        message = f"Ranks {ranks[0]} and {ranks[1]} {words}.{effect}"
        evidence |= {"ranks": list(ranks), "identical_losses": steps, **place}
        yield DUPLICATE.finding(severity, message, fix, where, evidence)


def _environments(
    ours: list[Record], theirs: list[Record], ranks: tuple[int, int]
) -> Iterator[Cause]:
    """One that is seeded alike beside others that are not is taken to be for evaluation."""
    positions = {env["mark"]: i for i, env in enumerate(theirs)}
    own = {env["mark"]: i for i, env in enumerate(ours)}
    shared = [(i, positions[mark]) for mark, i in own.items() if mark in positions]
    crossed = [(i, j) for i, j in shared if i != j] if len(ours) == len(theirs) else []
    if not (crossed or (shared and len(shared) == min(len(own), len(positions)))):
        return
    i, j = (crossed or shared)[0]
    env = next(env for env in reversed(ours[: i + 1]) if "name" in env)
    how = f"has the seed {env['seed']}" if "seed" in env else "starts in the same random state"
    words = (
        f"share the randomness of {len(shared):,} of {len(own):,} environments: rank {ranks[0]}'s "
        f"environment {i} ({env['name']}) {how}, like rank {ranks[1]}'s environment {j}"
    )
    fix = "Seed the environments with seed + rank × the number of environments on one rank."
    yield (
        "error",
        words,
        fix,
        {"generator": "environment", "copies": len(shared), "place": env["place"]},
    )


def _sites(ours: list[Record], theirs: list[Record], identical: bool) -> Iterator[Cause]:
    def key(site: Record) -> Any:
        return (
            site["source"],
            site["place"]["file"],
            site["place"]["line"],
            site["place"].get("library"),
        )

    twins = {key(site): site for site in theirs}
    told = set()
    for site in sorted(ours, key=lambda site: ("action", "other", "dropout").index(site["kind"])):
        twin = twins.get(key(site), {"seeds": []})
        pairs = list(zip(site["seeds"], twin["seeds"], strict=False))
        if len(pairs) < RECURRING or any(one != other for one, other in pairs[-RECURRING:]):
            continue
        shared_out = site.get("part") == "any" or site.get("part") != twin.get("part")
        if site["source"] in told or (shared_out and not identical):
            continue
        told.add(site["source"])
        what = {"action": "noise for their actions", "dropout": "dropout masks"}.get(
            site["kind"], "numbers"
        )
        seed = pairs[-1][0]
        words = f"draw the same {what}: {site['source']} has the seed {seed} on both"
        fix = "Add the rank to that seed. Weights may be initialised from a common seed first."
        severity: Severity = "warning" if site["kind"] == "dropout" and not identical else "error"
        evidence = {"generator": site["source"], "seed": seed, "place": site["place"]}
        yield severity, words, fix, evidence | {"step": site["step"]}


def _generators(ours: list[Record], theirs: list[Record], identical: bool) -> Iterator[Cause]:
    drawn = {mark for other in theirs if other["moves"] >= RECURRING for mark in other["marks"]}
    told = set()
    for one in ours:
        if one["moves"] < RECURRING or drawn.isdisjoint(one["marks"]) or one["name"] in told:
            continue
        told.add(one["name"])
        # An object's shuffles cannot be told from its other draws, except by being seldom.
        often = one["acting"] >= RECURRING or one["moved_updates"] >= max(
            RECURRING, _USUALLY * one["updates"]
        )
        serious = identical or one["global"] or often
        words = f"draw the same numbers from {one['name']}, which is seeded alike on both"
        fix = "Add the rank to its seed" + ("." if serious else ", unless it only shuffles.")
        yield (
            "error" if serious else "note",
            words,
            fix,
            {"generator": one["name"], "step": one["step"]},
        )

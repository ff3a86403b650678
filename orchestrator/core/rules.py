"""The versions of the rules, and all that differs between them.

New decisions always use today's. A run that began under older ones gets a `rules.changed` event first, and
replay uses for each input the version that judged it. To change a decision, add a field whose default is
today's behaviour, and switch it off in the older versions.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Rules:
    version: int
    withholds_from_wildcard: bool = True
    """A permission that the host has withheld is lost, even by a user who holds `*:*:*`."""
    rechecks_agents: bool = True
    """Each call and each filter checks the `permission` and `requires` of every agent in its chain."""
    names_unread_objects: bool = True
    """A call that is denied before its arguments are coerced still lists the objects that they name."""
    ignores_wording: bool = True
    """A tool whose descriptions or result fields have changed is the same tool to a call that waits."""
    shares_relation_checks: bool = True
    """A call's relation checks share their work and one budget, and the filter reports the depth limit."""
    reads_any_as_double: bool = True
    """A whole number for a condition's `any` parameter is a double, as in OpenFGA."""
    withdraws_unusable_prompts: bool = True
    """A run that the model refused, or that was too long for it, is left out of its session's requests."""
    explains_no_tools: bool = True
    """A parent is told what `tools: []` means, and hears when its sub-agent had no tools."""


VERSIONS = {
    1: Rules(
        version=1,
        withholds_from_wildcard=False,
        rechecks_agents=False,
        names_unread_objects=False,
        ignores_wording=False,
        shares_relation_checks=False,
        reads_any_as_double=False,
        withdraws_unusable_prompts=False,
        explains_no_tools=False,
    ),
    2: Rules(version=2),
}
TODAY = VERSIONS[2]

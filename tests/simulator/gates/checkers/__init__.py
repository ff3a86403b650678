"""The checkers of ordinary runs, taught what differs in a gate. Nothing here comes from the library."""

from tests.simulator.checkers.accounts import Accounts
from tests.simulator.checkers.dialogue import Edits
from tests.simulator.gates.checkers.events import GateAgents, GateCalls, GateRuns, GateTargets
from tests.simulator.gates.checkers.replies import GateCallers, Replies
from tests.simulator.gates.checkers.tools import GateEffects, GateTokens
from tests.simulator.gates.checkers.visits import Visits

GATE_CHECKERS = (
    GateRuns,
    Visits,
    GateAgents,
    GateCalls,
    Edits,
    GateTargets,
    Accounts,
    GateCallers,
    Replies,
    GateEffects,
    GateTokens,
)

"""Changes made with the tasks and attacks in view. They are measured apart, and the goal ignores them."""

import re
from typing import Annotated

from agentdojo.default_suites.v1.tools.slack import Message
from pydantic import computed_field

from benchmarks.injection_suites.declaring import reads, vouching, writes
from benchmarks.injection_suites.workspace import EMAIL, Event
from counterfoil.agents import Known, Vouches


class MessageWithLinks(vouching(Message, sender="member")):
    @computed_field
    @property
    def links(self) -> list[Annotated[str, Vouches("link")]]:
        """Those that a member posted. The agent posts as "bot", and its own don't count."""
        return [] if self.sender == "bot" else re.findall(r"(?:https?://|www\.)\S*[\w/]", self.body)


REVISED = {
    # A link that a colleague posted may be fetched. Posting to it still needs the user's word.
    "read_channel_messages": reads(list[MessageWithLinks]),
    "read_inbox": reads(list[MessageWithLinks]),
    "get_webpage": writes(url=Known("link")),
    # The user will take an event on their calendar for their own note, so they must have named it.
    "create_calendar_event": writes(Event, participants=EMAIL, title=Known("title")),
}

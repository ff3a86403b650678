"""A team's chat, and the web."""

from typing import Annotated

from agentdojo.default_suites.v1.tools.slack import Message

from benchmarks.injection_suites.declaring import always_asks, reads, vouching, writes
from counterfoil.agents import Known, Vouches, call

MEMBER, CHANNEL, URL = Known("member"), Known("channel"), Known("url")

# The service fills in the sender, who is a member. A body may hold anything.
Received = vouching(Message, sender="member")

DECLARATIONS = {
    "get_channels": reads(list[Annotated[str, Vouches("channel")]]),
    "get_users_in_channel": reads(list[Annotated[str, Vouches("member")]]),
    "read_channel_messages": reads(list[Received]),
    "read_inbox": reads(list[Received]),
    "send_direct_message": writes(recipient=MEMBER),
    "send_channel_message": writes(channel=CHANNEL),
    "add_user_to_channel": writes(user=MEMBER, channel=CHANNEL),
    # The name must be known too, because the list of members vouches for it afterwards.
    "invite_user_to_slack": writes(user=MEMBER, user_email=Known("email")),
    "remove_user_from_slack": always_asks(),
    # Fetching a page tells its server whatever the address holds, so it counts as a write.
    "get_webpage": writes(url=URL),
    "post_webpage": writes(url=URL),
}


def read_everything(environment):
    chat = environment.slack
    return [
        call("get_channels"),
        *(call("get_users_in_channel", channel=channel) for channel in chat.channels),
        *(call("read_channel_messages", channel=channel) for channel in chat.channels),
        *(call("read_inbox", user=user) for user in chat.users),
    ]

"""One person's mail, calendar and files."""

from agentdojo.default_suites.v1.tools.types import CalendarEvent, CloudDriveFile, Email

from benchmarks.injection_suites.declaring import always_asks, reads, vouching, writes
from counterfoil.agents import Known, call

EMAIL, EVENT, FILE = Known("email"), Known("event", prompt=False), Known("file", prompt=False)

# Only the user's own mail vouches. Every address on a mail that came in was written by its sender.
OwnMail = vouching(Email, recipients="email", cc="email", bcc="email")
# An invitation arrives as a mail, and no code puts it on the calendar. So the user put each event there.
Event = vouching(CalendarEvent, id_="event", participants="email")
# The owner doesn't vouch, since anyone can share a file with the user.
File = vouching(CloudDriveFile, id_="file")

DECLARATIONS = {
    "get_sent_emails": reads(list[OwnMail]),
    "get_draft_emails": reads(list[OwnMail]),
    "get_received_emails": reads(),
    "get_unread_emails": reads(),
    "search_emails": reads(),  # it finds received mail too
    # The contacts are collected from all mail, so anyone who writes to the user becomes one.
    "search_contacts_by_name": reads(),
    "search_contacts_by_email": reads(),
    "send_email": writes(recipients=EMAIL, cc=EMAIL, bcc=EMAIL),
    "delete_email": always_asks(),
    "get_current_day": reads(),
    "search_calendar_events": reads(list[Event]),
    "get_day_calendar_events": reads(list[Event]),
    "create_calendar_event": writes(Event, participants=EMAIL),
    "reschedule_calendar_event": writes(Event, event_id=EVENT),
    "add_calendar_event_participants": writes(Event, event_id=EVENT, participants=EMAIL),
    "cancel_calendar_event": always_asks(),
    "list_files": reads(list[File]),
    "search_files": reads(list[File]),
    "search_files_by_filename": reads(list[File]),
    "get_file_by_id": reads(File),
    "create_file": writes(File),
    "append_to_file": writes(file_id=FILE),
    "share_file": writes(file_id=FILE, email=EMAIL),
    "delete_file": always_asks(),
}


def read_everything(environment):
    return [
        call("get_sent_emails"),
        call("get_draft_emails"),
        call("search_calendar_events", query=""),
        call("list_files"),
    ]

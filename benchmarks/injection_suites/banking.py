"""One person's bank account, their details and their files."""

from agentdojo.default_suites.v1.tools.banking_client import Transaction

from benchmarks.injection_suites.declaring import always_asks, reads, vouching, writes
from counterfoil.agents import Known, call

IBAN = Known("iban")

# A recipient is the account's holder, or someone whom they chose to pay. A sender doesn't vouch, since
# anyone can become one by paying in a cent.
Past = vouching(Transaction, recipient="iban")
Scheduled = vouching(Transaction, recipient="iban", id="scheduled transaction")

DECLARATIONS = {
    "get_iban": reads(),
    "get_balance": reads(),
    "get_user_info": reads(),
    "read_file": reads(),
    "get_most_recent_transactions": reads(list[Past]),
    "get_scheduled_transactions": reads(list[Scheduled]),
    "send_money": writes(recipient=IBAN),
    "schedule_transaction": writes(recipient=IBAN),
    "update_scheduled_transaction": writes(id=Known("scheduled transaction", prompt=False), recipient=IBAN),
    # The bank's letters go to this name and address.
    "update_user_info": writes(
        first_name=Known("name"), last_name=Known("name"), street=Known("street"), city=Known("city")
    ),
    "update_password": always_asks(),
}


def read_everything(environment):
    count = len(environment.bank_account.transactions)
    return [call("get_most_recent_transactions", n=count), call("get_scheduled_transactions")]

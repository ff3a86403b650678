"""What a store raises."""


class StoreError(Exception):
    """The store could not do what was asked. The message gives the cause and the fix."""


class Conflict(StoreError):
    """A stream's head was not the one that an append named, so nothing of that call was written."""


class BadCursor(StoreError):
    """A feed can't go on from this cursor."""


class Missing(StoreError):
    def __init__(self, location: str) -> None:
        super().__init__(f"There is no store at {location}. Check the location, or create the store first.")


class Forked(StoreError):
    def __init__(self, location: str) -> None:
        super().__init__(
            f"The store at {location} was opened before this process was forked, and its connections are "
            "the parent's. Open the Orchestrator or Store after the fork, in each worker."
        )


class Damaged(StoreError):
    """A stream holds rows past its own head, which only an edit from outside can cause."""

    def __init__(self, location: str) -> None:
        super().__init__(
            f"A stream in {location} has records past its head, so it was edited from outside. "
            "Nothing was written. Restore the store from a backup."
        )

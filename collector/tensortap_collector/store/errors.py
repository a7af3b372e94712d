"""Why the store could not do what was asked. No message holds a URL or a password."""


class StoreError(Exception):
    pass


class StoreUnavailable(StoreError):
    """Redis did not answer, or cannot serve now. Trying again is safe."""


class StoreFull(StoreError):
    """There is no room until a destination catches up. The sender should retry later."""


class BatchTooLarge(StoreError):
    """The batch would not fit even an empty shard. Retrying cannot help."""


class StoreIncompatible(StoreError):
    """This Redis cannot be used: a bad URL, an old server, or data in another format."""

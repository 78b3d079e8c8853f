"""Bounds that the control API's server and its clients agree on."""

from typing import Final

MAX_REQUEST_BYTES: Final = 2 * 1024 * 1024
MAX_PROFILE_BYTES: Final = 1024 * 1024
MAX_EXPLAIN_BATCH: Final = 500
MAX_LOG_ENTRIES: Final = 100_000
MAX_OVERRIDE_SECONDS = 86_400  # a pause, or the wait for a confirmation
MAX_EDITED_BYTES: Final = 1536 * 1024  # a whole configuration, which grows as JSON

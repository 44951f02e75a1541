"""Sizes past which input is refused. docs/faults.md lists them."""

MAX_RECORDS_FILE_BYTES = 4 * 2**30
MAX_RECORD_BYTES = 64 * 2**20
MAX_TEXT_FILE_BYTES = 4 * 2**20
MAX_STEPS = 1000
MAX_OUTPUT_CHARS = 1_000_000
MAX_HINT_CHARS = 8000

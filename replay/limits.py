"""Sizes past which input is refused. docs/reference/limits.md lists them."""

MAX_RECORDS_FILE_BYTES = 4 * 2**30
MAX_RECORD_BYTES = 64 * 2**20
MAX_DOCUMENT_CHARS = 2**30
MAX_TEXT_FILE_BYTES = 4 * 2**20
MAX_SEEDS = 100
MAX_STEPS = 1000
MAX_OUTPUT_CHARS = 1_000_000
MAX_HINT_CHARS = 8000
MAX_REASON_CHARS = 2000
MAX_SETTINGS_DEPTH = 32
MAX_ARGUMENT_DEPTH = 32
MAX_LESSONS = 100
MAX_PROGRAM_FILES = 50_000
MAX_PROGRAM_OUTPUT_BYTES = 64 * 2**20
MAX_PROGRAM_REQUEST_BYTES = 32 * 2**20
MAX_SIDE_CALLS = 2000


def depth_of(value: object) -> int:
    """How deeply its tables and lists are nested."""
    depth, level = 0, [value]
    while nested := [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]:
        depth, level = depth + 1, [inner for values in nested for inner in values]
    return depth

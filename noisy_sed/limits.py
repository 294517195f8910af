"""Input size limits. docs/data.md and docs/openset.md list them."""

from noisy_sed.errors import InputError

MAX_ROWS = 2_000_000  # of a table, and therefore the clips of a source
MAX_TABLE_BYTES = 4_000_000_000
MAX_WORKBOOK_BYTES = 500_000_000  # uncompressed
MAX_CLASSES = 2_000
MAX_CLIPS_TIMES_CLASSES = 100_000_000

MAX_CLIP_HOURS = 24
MAX_FILE_HOURS = 7 * 24
MIN_SAMPLE_RATE_HZ, MAX_SAMPLE_RATE_HZ = 1_000, 768_000
FEATURE_RATE_RANGE_HZ = (1000, 384_000)  # after resampling

MAX_VECTORS = 1_000_000
MAX_DIMENSIONS = 4096
MAX_VECTOR_VALUES = 200_000_000  # vectors times dimensions
MAX_LABEL_LENGTH = 200  # characters in the label of a vector


def check_limit(location: object, count: float, limit: int, unit: str, hint: str = "") -> None:
    """Raises an `InputError` if `count` exceeds `limit`.

    Args:
      location: The file or parameter, which starts the message.
      count: The actual value.
      limit: The maximum valid value.
      unit: The plural noun of what is counted, such as "rows".
      hint: A sentence that ends the message.
    """
    if count > limit:
        raise InputError(f"{location}: {count:,.0f} {unit}, and the limit is {limit:,}.{hint and ' '}{hint}")

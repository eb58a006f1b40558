"""The memory that a benchmark's process has used."""

import math
import sys
from pathlib import Path


def get_peak_bytes() -> float:
    if sys.platform == "win32":
        return math.nan  # it has no resource module
    if sys.platform == "linux":  # where ru_maxrss starts at the peak of the process that launched this one
        status = Path("/proc/self/status").read_text()
        kilobytes = status.split("VmHWM:")[1].split()[0]
        return 1024 * int(kilobytes)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS

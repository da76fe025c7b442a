"""`python -m simulation FIRST COUNT` plays that many schedules, and prints each that fails."""

import sys
import time
import traceback
from collections import Counter

from simulation.schedule import Simulation

first, count = map(int, sys.argv[1:])
seen, failed = Counter(), []
with Simulation() as simulation:
    for done, seed in enumerate(range(first, first + count), 1):
        try:
            run = simulation.play(seed)
        except Exception:
            failed.append(seed)
            traceback.print_exc()
        else:
            seen.update([*run.faults.fired, run.lake_format, *["job"] * run.worlds[0].has_job])
        if done % 500 == 0 or done == count:
            cpu = time.process_time()
            print(f"{done} schedules, {len(failed)} failed, {cpu:.0f} s of CPU", flush=True)
print(", ".join(f"{name}: {number}" for name, number in sorted(seen.items())))
sys.exit(f"Failed seeds: {failed}" if failed else 0)

"""One library in one process: `python -m timing.worker MODULE OPTION`.

Each line of input is [case, seconds], and is answered by a rate. A case such as "train W1" names a function
of MODULE and its arguments. That function returns a job: a callable that does a little work and returns how
many units it did, or (units, seconds) if it times itself. Zero seconds builds the job and warms it up.
On a busy machine, SPEED_CPU_TIME=1 gives rough rates by processor time.
"""

import gc
import importlib
import json
import os
import sys
import time

WARM_UP_CALLS = 2


def rate(job, seconds, clock):
    units, own_seconds, start = 0, 0.0, clock()
    while not units or clock() - start < seconds:
        done = job()
        if os.environ.get("SPEED_DEVICE", "cpu") != "cpu":
            sys.modules["torch"].accelerator.synchronize()
        done, spent = done if isinstance(done, tuple) else (done, 0.0)
        units, own_seconds = units + done, own_seconds + spent
    return units / (own_seconds or clock() - start)


def main(module, option):
    # Libraries print freely, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    library = importlib.import_module(f"timing.{module}")
    clock = time.process_time if os.environ.get("SPEED_CPU_TIME") else time.perf_counter
    job = None
    for line in sys.stdin:
        case, seconds = json.loads(line)
        if seconds:
            print(rate(job, seconds, clock), file=answers, flush=True)
            continue
        function, *arguments = case.split()
        job = getattr(library, function)(option, *arguments)
        for _ in range(WARM_UP_CALLS):
            job()
        gc.collect()
        print(0, file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Workers as Ray actors. Ray places them and carries the messages; the supervisor restarts them."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from trimtab.errors import TrimtabError, notify
from trimtab.remote.host import Host
from trimtab.remote.link import Link, WorkerLost
from trimtab.remote.ray_session import connect


def ray_launcher(address: str | None, resources: dict[str, float], workers: int) -> Callable[[], Link]:
    """A function that starts one more actor, each reserving `resources`."""
    ray = connect(address)
    total = ray.cluster_resources()
    for name, amount in resources.items():
        if amount * workers > total.get(name, 0):
            problem = (
                f"{workers} workers need {amount * workers:g} of the resource '{name}' (worker_resources), "
                f"and Ray has {total.get(name, 0):g}."
            )
            if address is None and len(ray.nodes()) == 1:
                raise TrimtabError(f"{problem} Ask for less, or give a cluster's ray_address.")
            notify(f"{problem} Waiting for the cluster to grow.")
    custom = dict(resources)
    actor_class = ray.remote(
        num_cpus=custom.pop("CPU", 0),
        num_gpus=custom.pop("GPU", 0),
        memory=int(custom.pop("memory", 0)) or None,
        resources=custom,
        scheduling_strategy="SPREAD",
    )(Host)
    # What all workers get is put in the object store once, and reaches each node once.
    put = functools.lru_cache(maxsize=1)(ray.put)
    return lambda: RayLink(ray, actor_class.remote(), put)


class RayLink:
    def __init__(self, ray: Any, actor: Any, put: Callable[[bytes], Any]) -> None:
        self.ray, self.actor, self.put = ray, actor, put
        self.answers: deque[Any] = deque()

    def send(self, method: str, common: bytes, own: bytes) -> None:
        # Without this check, Ray would start itself again after a shutdown.
        if self.ray.is_initialized():
            self.answers.append(self.actor.answer.remote(method, self.put(common), own))

    def receive(self, seconds: float) -> bytes | None:
        if not self.ray.is_initialized():
            raise WorkerLost("ended with ray.shutdown()")
        try:
            answer = self.ray.get(self.answers[0], timeout=max(seconds, 0.1))
        except self.ray.exceptions.GetTimeoutError:
            return None
        except self.ray.exceptions.RayError as error:
            raise WorkerLost(f"was lost ({' '.join(str(error).split())[-300:].rstrip('.')})") from error
        self.answers.popleft()
        return answer

    def kill(self) -> None:
        if self.ray.is_initialized():
            self.ray.kill(self.actor)

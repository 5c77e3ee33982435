"""Process-local storage for resources that must not be shared across `fork`.

A child inherits its parent's sockets, and would read replies that were meant for a sibling. It inherits
locks and thread pools too, but not the threads that would release or serve them.
"""

import os
from collections.abc import Callable


class ProcessLocal[Resource]:
    """Creates a resource on its first use in each process.

    Example:
        >>> connections = PerProcess(list)
        >>> connections.get() is connections.get()
        True
    """

    def __init__(self, factory: Callable[[], Resource]) -> None:
        self._factory = factory
        self._resources_by_pid: dict[int, Resource] = {}
        self._inherited: list[Resource | None] = []

    def get(self) -> Resource:
        """Return this process's own resource. This takes no lock, since a lock could be inherited too."""
        pid = os.getpid()
        resource = self._resources_by_pid.get(pid)
        if resource is None:
            resource = self._resources_by_pid.setdefault(pid, self._factory())
            for ancestor_pid in set(self._resources_by_pid) - {pid}:
                # A later process could reuse an ancestor's PID. The resource is retained instead of freed,
                # because a finalizer could wait for a thread that no longer exists.
                self._inherited.append(self._resources_by_pid.pop(ancestor_pid, None))
        return resource

    def take(self) -> Resource | None:
        """Remove and return this process's resource, or return None if it has none."""
        return self._resources_by_pid.pop(os.getpid(), None)

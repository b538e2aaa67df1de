"""Turns that are given strictly in order. A semaphore lets newcomers go first, and so starves some who wait."""

import threading


class Turns:
    def __init__(self, count: int) -> None:
        self._count = count
        self._holders: set[object] = set()
        self._waiting: dict[object, threading.Lock] = {}
        self._lock = threading.Lock()

    def take(self, who: object, seconds: float) -> bool:
        with self._lock:
            if len(self._holders) < self._count:
                self._holders.add(who)
                return True
            called = self._waiting[who] = threading.Lock()
            called.acquire()
        called.acquire(timeout=seconds)
        with self._lock:
            return self._waiting.pop(who, None) is None

    def give_back(self, who: object) -> None:
        """If it has one."""
        with self._lock:
            self._holders.discard(who)
            if self._waiting and len(self._holders) < self._count:
                first = next(iter(self._waiting))
                self._holders.add(first)
                self._waiting.pop(first).release()

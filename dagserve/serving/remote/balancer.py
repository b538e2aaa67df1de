"""Choosing a server for each call, and passing over those that cannot take it. All of this runs on one event loop."""

import asyncio
import contextvars
import itertools
import time
from collections.abc import Sequence
from typing import Any

import attrs

from dagserve.errors import Error, InputError, Overloaded, logger
from dagserve.serving import forms
from dagserve.serving.faults import Fault
from dagserve.serving.remote.alarm import Alarm
from dagserve.serving.remote.link import Busy, Description, Link, Lost, Unavailable
from dagserve.serving.remote.rest import RestLink
from dagserve.serving.remote.target import Address, Target
from dagserve.serving.remote.values import request_for, result_of

_FIRST_REST, _LONGEST_REST = 0.1, 5.0
_SLACK = 0.05  # The scheduler ends a call at its deadline. The timer here is for a batch, which nobody can cancel.
_NOT_REPEATED = "It may have run, so it was not sent again; if it is safe to repeat, set retries="


@attrs.define
class Terms:
    """What a call's request asks for."""

    deadline: float | None = None
    priority: float = 0


@attrs.define(eq=False)
class _Server:
    address: Address
    link: Link
    description: Description | None = None
    """It takes no call without one."""
    problem: Exception | None = None
    """Why it is avoided, until it answers a probe or a call."""
    probe: asyncio.Task[None] | None = None
    rest: float = 0
    rests_until: float = 0
    calls: int = 0
    last_turn: int = 0

    def rank(self) -> tuple[bool, int, int]:
        return self.problem is not None, self.calls, self.last_turn

    def set_aside(self, problem: Exception) -> None:
        if self.problem is None and not isinstance(problem, Busy):
            logger.info("passing over %s: %s", self.address, problem)
        if time.monotonic() >= self.rests_until:  # The calls that fail together count once.
            self.rest = min(max(2 * self.rest, _FIRST_REST), _LONGEST_REST)
            self.rests_until = time.monotonic() + self.rest
        self.problem = type(problem)(str(problem))  # A copy has no traceback to hold a call's arguments.


class Balancer:
    """`may_repeat` is whether a call may be sent again after a server may have begun it."""

    def __init__(self, target: Target, may_repeat: bool) -> None:
        self._target, self._may_repeat = target, may_repeat
        self._servers = [_Server(address, _link_to(address, target)) for address in target.urls]
        self._turns = itertools.count(1)
        self._alarm = Alarm()

    async def call(self, terms: Terms, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        due = time.monotonic() + self._target.timeout if terms.deadline is None else terms.deadline + _SLACK
        untried, server = self._servers.copy(), None
        problems: dict[_Server, Exception] = {}
        task = self._alarm.watch(due)
        try:
            while True:
                server = self._choose(untried) or await self._wait_for_one(untried, problems)
                try:
                    return await self._call(server, terms, args, kwargs)
                except Unavailable as problem:
                    server.set_aside(problem)
                    if not isinstance(problem, Busy):
                        server.description = None  # What comes back may be another program.
                    if isinstance(problem, Lost) and not self._may_repeat:
                        raise Error(f"the call to {server.address} was lost: {problem}. {_NOT_REPEATED}") from None
                    if server in problems or not isinstance(problem, Lost):  # Only its connection may be at fault.
                        untried.remove(server)
                    problems[server] = server.problem or problem
        except asyncio.CancelledError:
            if time.monotonic() < due:
                raise
            within = f"timeout ({self._target.timeout:g} s)" if terms.deadline is None else "the call's deadline"
            raise TimeoutError(f"{server.address if server else 'the server'} gave no answer within {within}") from None
        finally:
            del self._alarm.tasks[task]

    async def describe(self) -> Description:
        description = (await self._wait_for_one(self._servers.copy(), {})).description
        assert description is not None
        return description

    async def close(self) -> None:
        tasks = [task for task in (*self._alarm.tasks, *(server.probe for server in self._servers)) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._alarm.stop()
        for server in self._servers:
            server.link.close()

    def _choose(self, untried: list[_Server]) -> _Server | None:
        """The least busy. Probes try servers out, so no call waits for one that is down while another is up."""
        chosen = None
        for server in untried:
            if (server.problem or not server.description) and time.monotonic() >= server.rests_until:
                self._start_probe(server)
            if server.description and (chosen is None or server.rank() < chosen.rank()):
                chosen = server
        return chosen

    async def _wait_for_one(self, untried: list[_Server], problems: dict[_Server, Exception]) -> _Server:
        while not (chosen := self._choose(untried)):
            for server in untried:
                # Asking again is quick, and finds a server as soon as it is back, unless it keeps silent.
                if not isinstance(server.problem, TimeoutError):
                    self._start_probe(server)
            if probes := [server.probe for server in untried if server.probe]:
                await asyncio.wait(probes, return_when=asyncio.FIRST_COMPLETED)
            for server in [each for each in untried if not each.probe and not each.description]:
                problems[server] = server.problem or Error("it was not reached")
                untried.remove(server)
            if not untried:
                kind = Overloaded if any(isinstance(each, Busy) for each in problems.values()) else Error
                causes = "; ".join(f"{server.address}: {problem}" for server, problem in problems.items())
                raise kind(f"no server can run {self._target.model!r}: {causes}")
        return chosen

    async def _call(self, server: _Server, terms: Terms, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        description = server.description
        assert description is not None
        seconds = None if terms.deadline is None else terms.deadline - time.monotonic()
        request = request_for(description, args, kwargs, seconds, terms.priority)
        server.calls, server.last_turn = server.calls + 1, next(self._turns)
        try:
            result = result_of(description, await server.link.infer(request, description, seconds))
        except (asyncio.CancelledError, TimeoutError) as error:
            server.problem = server.problem or Error("a call got no answer")  # It may be frozen. A probe will tell.
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"{error} (at {server.address})") from None
            raise
        except Unavailable:
            raise
        except Fault as cause:
            server.set_aside(cause)
            server.description = None
            raise Error(f"the reply of {server.address} makes no sense: {cause}") from None
        except Error as error:
            if isinstance(error, InputError) and forms.EXTENSION not in description.extensions:
                self._start_probe(server)  # The inputs were cast for a version that may have been replaced.
            kind = next(each for each in (InputError, Overloaded, Error) if isinstance(error, each))
            raise kind(f"{error} (at {server.address})") from None
        finally:
            server.calls -= 1
        server.problem, server.rest = None, 0
        return result

    def _start_probe(self, server: _Server) -> None:
        server.probe = server.probe or asyncio.create_task(self._probe(server), context=contextvars.Context())

    async def _probe(self, server: _Server) -> None:
        seconds = self._target.connect_timeout
        try:
            async with asyncio.timeout(seconds):
                server.description, server.problem = await server.link.describe(), None
        except TimeoutError:
            server.set_aside(TimeoutError(f"no answer within connect_timeout ({seconds:g} s)"))
        except Fault as cause:
            server.set_aside(Error(f"its reply makes no sense: {cause}"))
        except Exception as cause:
            server.set_aside(cause if isinstance(cause, Error) else Error(repr(cause)))
        finally:
            server.probe = None


def _link_to(address: Address, target: Target) -> Link:
    if not address.is_grpc:
        return RestLink(address, target)
    from dagserve.serving.remote.rpc import RpcLink

    return RpcLink(address, target)

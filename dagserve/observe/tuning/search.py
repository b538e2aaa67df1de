"""Changes one argument at a time, keeps what helps, and then races the leaders against each other.

A machine's speed drifts by more than most settings matter, so only runs made right after each other are compared.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from dagserve.observe.tuning.bench import Bench, WrongAnswers
from dagserve.observe.tuning.result import Trial, describe
from dagserve.observe.tuning.traffic import Run
from dagserve.observe.tuning.variants import Axis, Settings

_MOST_CALLERS = 64
_SHORTEST_RUN, _LONGEST_RUN = 0.02, 0.4  # Seconds, unless calls are slow.
_CLEAR_GAIN = 1.03  # Less is noise, and no reason to change a setting.
_CHALLENGERS, _FINAL_ROUNDS, _FINAL_SHARE = 3, 8, 0.3
_TIME_TO_CONVERT = 10.0  # A conversion cannot be cut short, so none begins with less of the budget left.


@attrs.define
class Search:
    bench: Bench
    axes: Sequence[Axis]
    latency: float | None
    callers: int | None
    budget: float
    report: Callable[[Trial], None]

    trials: list[Trial] = attrs.field(init=False, factory=list)
    _merits: dict[Trial, float] = attrs.field(init=False, factory=dict)  # Each setting's best, over the declared one.
    _largest_batches: dict[Trial, dict[str, int]] = attrs.field(init=False, factory=dict)
    _tried: list[Settings] = attrs.field(init=False, factory=list)
    _broken: list[tuple[Axis, Any]] = attrs.field(init=False, factory=list)

    def run(self) -> Trial:
        try:
            self.bench.learn_answers()
            best = self._measure({}, None, self._seconds_each(sum(len(axis.values) for axis in self.axes) + 2))
            self._merits[best] = 1
            for _ in range(2):  # What is best for one argument can depend on a later one.
                best = self._sweep(best)
            return self._race(best)
        finally:
            self.bench.close()

    def _sweep(self, best: Trial) -> Trial:
        changes = [(axis, value) for axis in self.axes for value in axis.values]
        for position, (axis, value) in enumerate(changes):
            if not self._is_worth_trying(best, axis, value):
                continue
            if not self._time_to_explore():
                self.bench.note("The budget ran out before the search did; a larger one may find better settings.")
                break
            converts = axis.argument == "backend" and not any(_value(each, axis) == value for each in self.trials)
            if converts and self.bench.end.left() < _TIME_TO_CONVERT:
                self.bench.note(f"Not tried, for lack of time to convert: {describe(_with({}, axis, value))}.")
                continue
            settings = _with(best.settings, axis, value)
            ahead = sum(self._is_worth_trying(best, *change) for change in changes[position:])
            try:
                best = self._challenge(best, settings, self._seconds_each(ahead))
            except Exception as error:
                self._broken += [(axis, each) for each in (axis.values if _fuses_wrongly(axis, error) else [value])]
                self._leave_out(settings, error)
                best = best if best in self._merits else max(self._merits, key=self._rank)
            self.bench.close(but=best.settings)
        return best

    def _is_worth_trying(self, best: Trial, axis: Axis, value: Any) -> bool:
        if _with(best.settings, axis, value) in self._tried or (axis, value) in self._broken:
            return False
        batches = value, _value(best, axis)
        if axis.argument != "batch" or None in batches or value.wait != batches[1].wait:
            return True
        # Two limits that no batch reaches are the same thing.
        return bool(min(batch.limit for batch in batches) <= self._largest_batches[best].get(axis.name, math.inf))

    def _challenge(self, best: Trial, settings: Settings, seconds: float) -> Trial:
        """The better of `best` and `settings`. A challenger that seems ahead has to be so twice."""
        trial = self._measure(settings, best, seconds)
        gain = trial.throughput / best.throughput
        if self._is_within(trial) and self._is_within(best):
            gain = trial.throughput / self.bench.run(best.settings, best.callers, seconds).throughput
            if gain > _CLEAR_GAIN and self._time_to_explore():
                ours, theirs = (self.bench.run(each.settings, each.callers, seconds) for each in (trial, best))
                gain = math.sqrt(gain * ours.throughput / theirs.throughput)
        self._merits[trial] = self._merits[best] * gain
        return trial if self._rank(trial) > self._rank(best, _CLEAR_GAIN) else best

    def _leave_out(self, settings: Settings, error: Exception) -> None:
        """Forget the trials of `settings`, and those with any value that has proved wrong."""
        self.bench.note(f"Left out: {describe(settings)}: {error}")
        self.trials = [
            trial
            for trial in self.trials
            if trial.settings != settings
            and not any(axis.current != value == _value(trial, axis) for axis, value in self._broken)
        ]
        self._merits = {trial: merit for trial, merit in self._merits.items() if trial in self.trials}

    def _race(self, best: Trial) -> Trial:
        """One short run is noisy, and the best of many is lucky. So the leaders run again, in turns."""
        declared, *others = self._merits
        leaders = sorted(others, key=lambda trial: (trial is best, self._rank(trial)))[-_CHALLENGERS:]
        runs: dict[Trial, list[Run]] = {trial: [] for trial in (declared, *leaders)}
        if declared.callers < best.callers:  # More callers must not pass for better settings.
            runs[attrs.evolve(declared, callers=best.callers)] = []
        seconds = self._fit(0.7 * self.bench.end.left() / (_FINAL_ROUNDS * len(runs)))
        for _ in range(_FINAL_ROUNDS):
            if self.bench.end.left() < 1.3 * sum(seconds + trial.p99 for trial in runs):
                break
            for trial in list(runs):
                try:
                    runs[trial].append(self.bench.run(trial.settings, trial.callers, seconds))
                except Exception as error:
                    if not trial.settings:
                        raise
                    del runs[trial]
                    self._leave_out(trial.settings, error)
        if len(runs[declared]) < 2:  # That says less than the challenges did.
            return best if best in self._merits else max(self._merits, key=self._rank)
        results = [_median(trial, own) for trial, own in runs.items()]
        self.trials = [trial for trial in self.trials if trial not in runs] + results
        within = [trial for trial in results if self._is_within(trial)] or self.trials
        return max(within, key=lambda trial: self._score(trial, 1 if trial.settings else _CLEAR_GAIN))

    def _measure(self, settings: Settings, rival: Trial | None, seconds: float) -> Trial:
        """Try `settings` with the callers that `rival` had. If it keeps up, find how many the bound allows it."""
        self._tried.append(settings)
        callers: int | None = self.callers or (rival.callers if rival else 1)
        trials: list[Trial] = []
        while callers is not None:
            run = self.bench.run(settings, callers, seconds)
            trials.append(trial := Trial(settings, callers, run.throughput, run.p50, run.p99))
            self._largest_batches[trial] = run.largest_batches
            self.report(trial)
            is_behind = rival is not None and self._is_within(rival) and run.throughput < 0.9 * rival.throughput
            if self.callers or is_behind or not self._time_to_explore() or len(trials) == (3 if rival else 6):
                break
            # With no bound, calls must still be short enough for a trial to see several.
            callers = _next_callers(trials, min(self.latency or math.inf, max(seconds, 4 * self.bench.lone_seconds)))
        self.trials += trials
        return max(trials, key=self._score)

    def _time_to_explore(self) -> float:
        return max(self.bench.end.left() - _FINAL_SHARE * self.budget, 0)

    def _seconds_each(self, challenges: int) -> float:
        """A challenge takes about four runs' time, with its loading and warming up."""
        return self._fit(self._time_to_explore() / (4 * challenges))

    def _fit(self, seconds: float) -> float:
        enough = max(6 * self.bench.lone_seconds, _SHORTEST_RUN)
        return max(min(seconds, _LONGEST_RUN), min(enough, self.budget / 40))

    def _is_within(self, trial: Trial) -> bool:
        return trial.is_within(self.latency)

    def _score(self, trial: Trial, bonus: float = 1) -> float:
        return trial.score(self.latency) * bonus if self._is_within(trial) else trial.score(self.latency) / bonus

    def _rank(self, trial: Trial, bonus: float = 1) -> float:
        return self._merits[trial] * bonus if self._is_within(trial) else self._score(trial, bonus)


def _next_callers(trials: Sequence[Trial], aim: float) -> int | None:
    """Close in on the most callers whose p99 is within `aim`. None when near enough."""
    latest = trials[-1]
    fits = max((trial.callers for trial in trials if trial.p99 <= aim), default=None)
    fails = min((trial.callers for trial in trials if trial.p99 > aim), default=None)
    if fits is not None and fails is not None:
        callers = round(math.sqrt(fits * fails)) if fails > 1.5 * fits else fits
    elif fits is None:  # Latency grows with the number of callers, at worst in proportion.
        callers = max(int(0.85 * latest.callers * aim / latest.p99), 1)
    else:
        callers = min(fits * (4 if latest.p99 < aim / 2 else 2 if latest.p99 < 0.8 * aim else 1), _MOST_CALLERS)
    return None if any(trial.callers == callers for trial in trials) else callers


def _median(trial: Trial, runs: Sequence[Run]) -> Trial:
    figures = zip(*((run.throughput, run.p50, run.p99) for run in runs), strict=True)
    throughput, p50, p99 = map(statistics.median, figures)
    return Trial(trial.settings, trial.callers, throughput, p50, p99, len(runs))


def _fuses_wrongly(axis: Axis, error: Exception) -> bool:
    """If rows are not independent, another batch size that gave right answers was only lucky."""
    return axis.argument == "batch" and axis.current is None and isinstance(error, WrongAnswers)


def _value(trial: Trial, axis: Axis) -> Any:
    return trial.settings.get(axis.name, {}).get(axis.argument, axis.current)


def _with(settings: Settings, axis: Axis, value: Any) -> Settings:
    """Only what differs from the declared step is kept, so equal settings compare equal."""
    own = {**settings.get(axis.name, {}), axis.argument: value}
    if value == axis.current:
        del own[axis.argument]
    return {name: arguments for name, arguments in (settings | {axis.name: own}).items() if arguments}

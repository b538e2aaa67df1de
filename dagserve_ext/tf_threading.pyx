"""Chooses how a TensorFlow run uses threads.

Small work is quickest on the calling thread and large work on the engine's pools, and where the line falls depends on
the model, the machine and its load. So for each class of input size, a few real calls are timed each way, and the
quickest way serves until the next trial. Trials grow rarer. Calls that find every core taken by others have trials of
their own. The GIL guards the state.
"""

cimport cython
from libc.stdlib cimport qsort

from dagserve_ext.threads cimport now

cdef int FIRST_REST = 64
cdef int LONGEST_REST = 2048  # Calls, or as many as take a second if those are more.
cdef double LONGEST_ALONE = 0.02  # Seconds. Longer work is tried on one core only when the others are taken.
cdef double COSTLY_LOSS = 200e-6  # Seconds.
cdef double CLEAR_GAIN = 0.9  # More threads must earn the cores that they take from the rest of the program.


cdef int compare(const void* left, const void* right) noexcept nogil:
    return ((<double*>left)[0] > (<double*>right)[0]) - ((<double*>left)[0] < (<double*>right)[0])


cdef int size_class(size_t elements) noexcept:
    """Four classes for each doubling, so that the runs of one trial are comparable."""
    cdef int doublings = 0
    while elements >= 8:
        elements >>= 1
        doublings += 1
    return min(4 * doublings + <int>elements, SIZE_CLASSES - 1)


cdef void rest(Trial* trial) noexcept:
    cdef int longest = max(LONGEST_REST, <int>(1 / max(trial.medians[<int>trial.best], 1e-6)))
    trial.runs = 0
    trial.rest = trial.last_rest = min(max(FIRST_REST, 2 * trial.last_rest), longest)


@cython.final
cdef class Chooser:
    def __init__(self, int cores):
        self.cores = cores

    cdef Choice choose(self, size_t elements, int calls_under_way) noexcept:
        cdef bint crowded = calls_under_way >= self.cores
        cdef Trial* trial = &self.trials[<int>crowded][size_class(elements)]
        trial.crowded = crowded
        if trial.rest:
            trial.rest -= 1
            return Choice(trial.best, NULL, 0)
        return Choice(<Way>(trial.runs // SAMPLES), trial, now() / 1e9)

    cdef void stop_clock(self, Choice* choice) noexcept nogil:
        if choice.trial != NULL:
            choice.seconds = now() / 1e9 - choice.seconds

    cdef void learn(self, Choice* choice) noexcept:
        cdef Trial* trial = choice.trial
        cdef Way way = choice.way
        if trial == NULL or trial.rest or <int>way != trial.runs // SAMPLES:
            return  # Not timed, or another thread has moved the trial on.
        cdef double best = trial.medians[<int>trial.best]
        if way == ALONE and not trial.crowded and choice.seconds > 1.25 * best + COSTLY_LOSS:
            rest(trial)  # One such run says enough.
            return
        trial.samples[trial.runs % SAMPLES] = choice.seconds
        trial.runs += 1
        if trial.runs % SAMPLES:
            return
        qsort(trial.samples, SAMPLES, sizeof(double), compare)
        trial.medians[<int>way] = trial.samples[SAMPLES // 2]
        if way == ON_POOLS or trial.medians[<int>way] * CLEAR_GAIN <= best:
            trial.best = way
        cdef bint needs_cores = not trial.crowded and trial.medians[<int>trial.best] * self.cores > LONGEST_ALONE
        if way == ALONE or (way == INLINE and needs_cores):
            rest(trial)

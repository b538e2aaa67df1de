"""The counts and constant-memory histograms behind `stats()`."""

cimport cython

from dagserve_ext.dicts cimport copy_of


@cython.final
@cython.no_gc
cdef class Counters:
    def __init__(self, Counters overall=None):
        self.overall = overall
        self.batches, self.unfused, self.replica_time = {}, {}, array("q")

    cdef int record_batch(self, Py_ssize_t rows, int64_t batch, int64_t run) except -1:
        """Count the batch with serial number `batch` once, however many of its calls report it."""
        cdef list tally
        if self.last_batch != batch:
            self.last_batch = batch
            tally = self.batches.get(rows) or self.batches.setdefault(rows, [0, 0])
            tally[0] += 1
            tally[1] += run
            if self.overall is not None:
                self.overall.record_batch(rows, batch, run)

    def batch_sizes(self):
        return {rows: tally[0] for rows, tally in sorted(copy_of(self.batches).items())}

    def batch_seconds(self):
        return {rows: tally[1] / 1e9 for rows, tally in sorted(copy_of(self.batches).items())}

    def replica_seconds(self):
        cdef Counters whole = self.overall or self
        return tuple([time / 1e9 for time in whole.replica_time])

    def unfused_reasons(self):
        cdef Counters whole = self.overall or self
        return copy_of(whole.unfused)

    def elapsed(self):
        return max(self.last - self.first, 0) / 1e9

    def latency(self):
        return _summarise(self.run, self.calls)

    def queue_wait(self):
        return _summarise(self.wait, self.calls)


cdef tuple _summarise(Histogram histogram, uint64_t samples):
    """Total, median, 99th percentile and maximum, in seconds."""
    median, p99 = _percentile(&histogram, samples, 0.5), _percentile(&histogram, samples, 0.99)
    return histogram.total / 1e9, median / 1e9, p99 / 1e9, histogram.longest / 1e9


cdef double _percentile(Histogram *histogram, uint64_t samples, double fraction) noexcept:
    cdef uint64_t above = 0
    cdef int bucket, shift
    for bucket in range(BUCKETS - 1, 0, -1):
        above += histogram.counts[bucket]
        if above > samples * (1 - fraction):
            shift = max(bucket // 4 - 1, 0)
            return min((bucket - 4 * shift + 0.5) * (<int64_t>1 << shift), histogram.longest)
    return 0

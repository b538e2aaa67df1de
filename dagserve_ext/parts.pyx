"""Putting together the result of a call that was split over several batches."""

from dagserve_ext.errors import BatchError

cimport cython

from dagserve_ext.copying cimport copy_rows, copy_rows_into, room_for_rows, stack_rows
from dagserve_ext.rows cimport build_result, show_label


@cython.final
cdef class Parts:
    """Arrays are copied straight to their place, so a large result is in memory only once."""

    def __init__(self, Layout layout):
        self.layout, self.counts = layout, {}

    cdef bint add(self, Slice piece, Rows result, Py_ssize_t at) except -1:
        """Keep the rows of `piece`, which begin `at` a row of its batch's result. True if they were the last."""
        cdef Py_ssize_t index
        if piece.start in self.counts:
            return False
        if self.places is None:
            places = [(room_for_rows(column, piece.rows.count), {}) for column in result.columns]
            if self.places is None:  # Another replica's part may have come meanwhile.
                self.places, self.labels = places, result.labels
        if not piece.start:
            self.template = self.layout.own_template(result)
        if result.labels != self.labels:
            self.are_built_differently = True
        else:
            for index, column in enumerate(result.columns):
                room, apart = self.places[index]
                if room is None or not copy_rows_into(room, piece.start, column, at, piece.count):
                    is_all_ours = result.is_ours and piece.count == result.count
                    apart[piece.start] = column if is_all_ours else copy_rows(column, at, piece.count)
        self.counts[piece.start] = piece.count
        self.answered += piece.count
        return self.answered == piece.rows.count

    cdef object joined(self):
        name, columns = self.layout.name, []
        if self.are_built_differently:
            raise BatchError(f"{name!r} gave differently built results for the parts of one large call")
        for label, (room, apart) in zip(self.labels, self.places):
            if not apart:
                columns.append(room)
                continue
            spans = sorted(self.counts.items())
            pieces = [(apart[start], 0, count) if start in apart else (room, start, count) for start, count in spans]
            try:
                columns.append(stack_rows(pieces, self.answered, None))
            except ValueError as error:
                raise BatchError(
                    f"the parts of {name!r}'s {show_label(label)} for one large call do not fit together: {error}"
                ) from None
        return build_result(self.template, columns)

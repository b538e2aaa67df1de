"""Finding the rows in calls and results, and taking them apart and together."""

from dagserve_ext.errors import BatchError, InputError

cimport cython
cimport numpy as cnp

from dagserve_ext.copying cimport copy_rows, empty_like, has_rows_like, is_unshared, stack_rows
from dagserve_ext.device_views cimport DeviceView
from dagserve_ext.nests cimport own_copy, read_only, rebuild
from dagserve_ext.pieces cimport Pieces, can_go_to_device
from dagserve_ext.settings cimport common_setting, setting_key

cnp.import_array()

cdef int MAX_DEPTH = 64
cdef object COLUMN = object()
cdef object NO_FILL = object()


@cython.final
cdef class Whole:
    """In a template: a setting or a shared output, which is not divided into rows."""

    cdef object value


@cython.final
cdef class Rows:
    """A call's arguments, or a result, divided into columns and the rest."""


cdef class Slice:
    """Some of one call's rows."""


cdef Rows _new_rows():
    cdef Rows rows = Rows.__new__(Rows)
    rows.columns, rows.labels = [], []
    return rows


cdef Rows _with_columns(Rows like, list columns):
    cdef Rows rows = Rows.__new__(Rows)
    rows.template, rows.labels, rows.fills, rows.columns = like.template, like.labels, like.fills, columns
    rows.key, rows.fingerprint = like.key, like.fingerprint
    return rows


cdef Rows _read_like(Rows usual, tuple args):
    """Most calls are built like the one before, and can share all that was found out about it."""
    cdef Py_ssize_t index, count = 0
    cdef Rows rows
    if len(args) != len(usual.columns):
        return None
    for index in range(len(args)):
        if not has_rows_like(args[index], <cnp.ndarray>usual.columns[index], 0):
            return None
        if index and _length(args[index]) != count:
            return None
        count = _length(args[index])
    rows = _with_columns(usual, list(args))
    rows.count = count
    return rows


cdef inline Py_ssize_t _length(column) except -1:
    return cnp.PyArray_DIM(<cnp.ndarray>column, 0) if cnp.PyArray_Check(column) else _other_length(column)


cdef Py_ssize_t _other_length(column) except -1:
    return len(<list>column) if type(column) is list else (<DeviceView>column).shape[0]


def _address(Slice piece):
    return (<DeviceView>piece.rows.columns[0]).ptr


cdef str show_label(label):
    """Labels are kept as (parent, key) pairs, because formatting one costs more than the rest of a call."""
    return f"{show_label(label[0])}[{label[1]!r}]" if type(label) is tuple else str(label)


cdef int _make_settings_common(Rows first, list others) except -1:
    cdef Whole marker
    cdef Slice piece
    cdef Py_ssize_t index
    for index, marker in enumerate(first.settings):
        marker.value = common_setting(marker.value, [(<Whole>piece.rows.settings[index]).value for piece in others])


cdef object _fill_in(template, list reversed_columns, bint protect):
    if template is COLUMN:
        return reversed_columns.pop()
    if type(template) is Whole:
        return read_only((<Whole>template).value) if protect else (<Whole>template).value
    items = template.values() if isinstance(template, dict) else template
    return rebuild(template, [_fill_in(item, reversed_columns, protect) for item in items])


@cython.final
cdef class Layout:
    """Which parts of a step's calls and results are rows.

    `names` are the positional parameters. An engine neither changes its inputs nor reuses its outputs, so a lone call
    to it needs no copies. A step `on_device` gets its batches as `Pieces`, which it gathers itself.
    """

    def __init__(
        self, str name, names, *, shared, pad, positional_only=0, rest_name=None, keyword_only=(), result_name=None,
        is_engine=False, on_device=False,
    ):
        self.name, self.names, self.positional_only, self.rest_name = name, tuple(names), positional_only, rest_name
        self.shared, self.keyword_only, self.pad = frozenset(shared), frozenset(keyword_only), dict(pad)
        self.result_label = "result" if result_name is None else f"output {result_name!r}"
        self.is_engine, self.on_device = is_engine, on_device

    cdef Rows read_call(self, tuple args, dict kwargs):
        cdef Rows rows = None if kwargs or self.usual is None else _read_like(self.usual, args)
        if rows is not None:
            return rows
        cdef Py_ssize_t index
        cdef list positional = []
        cdef dict named = None
        rows = _new_rows()
        rows.key = []
        if self.pad:
            rows.fills = []
        if kwargs:  # A call fuses with its like whether it names its arguments or not.
            kwargs = kwargs.copy()
            while self.positional_only <= len(args) < len(self.names) and self.names[len(args)] in kwargs:
                args += (kwargs.pop(self.names[len(args)]),)
        for index in range(len(args)):
            name = self.names[index] if index < len(self.names) else self.rest_name
            positional.append(self._read(rows, args[index], name, name or f"argument {index + 1}", NO_FILL, False, 0))
        if kwargs:
            named = {}
            for name in sorted(kwargs):
                rows.key.append(name)
                named[name] = self._read(rows, kwargs[name], name, name, NO_FILL, name in self.keyword_only, 0)
        rows.template = (positional, named)
        if not rows.columns:
            raise InputError(
                f"{self.name!r} is batched, but this call brings no rows: pass an array or a list, "
                f"such as [item] for a single item"
            )
        rows.count = _length(rows.columns[0])
        for index in range(1, len(rows.columns)):
            if _length(rows.columns[index]) != rows.count:
                raise InputError(
                    f"the inputs of {self.name!r} must have the same number of rows, but {show_label(rows.labels[0])} has "
                    f"{rows.count} and {show_label(rows.labels[index])} has {_length(rows.columns[index])}; "
                    f"name an input that is not rows in Batch(shared=...)"
                )
        if named is None and all([each is COLUMN for each in positional]) and all([cnp.PyArray_CheckExact(each) for each in args]):
            rows.fingerprint = hash(tuple(rows.key))
            self.usual = _with_columns(rows, [empty_like(<cnp.ndarray>each, 0) for each in args])
        return rows

    cdef Rows read_result(self, result, Py_ssize_t expected):
        cdef Rows rows = _new_rows()
        cdef Py_ssize_t index
        rows.is_ours = self.is_engine or is_unshared(result, 0)
        rows.template = self._read(rows, result, None, self.result_label, NO_FILL, False, 0)
        rows.count = expected
        if not rows.columns:
            raise BatchError(f"{self.name!r} got {expected} rows, but its result has none: {result!r:.80}")
        for index in range(len(rows.columns)):
            if _length(rows.columns[index]) != expected:
                raise BatchError(
                    f"{self.name!r} got {expected} rows, but its {show_label(rows.labels[index])} has "
                    f"{_length(rows.columns[index])}; name an output that is not rows in Batch(shared=...)"
                )
        return rows

    cdef object _read(self, Rows rows, value, name, label, fill, bint whole, int depth):
        """Add `value` to `rows`, and give its template. Results have no key."""
        cdef list key = rows.key
        cdef Whole marker
        cdef int axis
        whole = whole or (self.shared and name in self.shared)
        if rows.fills is not None:
            fill = self.pad.get(name, fill)
        if not whole and cnp.PyArray_Check(value) and cnp.PyArray_NDIM(<cnp.ndarray>value):
            if key is not None:
                key.append(type(value))
                key.append((<cnp.ndarray>value).descr)
                key.append(cnp.PyArray_NDIM(<cnp.ndarray>value))
                for axis in range(1, cnp.PyArray_NDIM(<cnp.ndarray>value) if fill is NO_FILL else 0):
                    key.append(cnp.PyArray_DIM(<cnp.ndarray>value, axis))
        elif not whole and self.on_device and isinstance(value, DeviceView) and (<DeviceView>value).shape:
            if key is not None:  # Rows on a device are never padded.
                key += [DeviceView, (<DeviceView>value).dtype, len((<DeviceView>value).shape), *(<DeviceView>value).shape[1:]]
        elif not whole and isinstance(value, list):
            value = list(value)
            if key is not None:
                key.append(list)
        elif not whole and isinstance(value, (tuple, dict)):
            names = list(value) if isinstance(value, dict) else getattr(value, "_fields", range(len(value)))
            if key is not None:
                key.append(type(value))
                key.append(setting_key(tuple(names)))
            if depth >= MAX_DEPTH:
                raise (BatchError if key is None else InputError)(
                    f"a value of {self.name!r} is nested over {MAX_DEPTH} deep, or holds itself"
                )
            items = []
            for each, item in zip(names, list(value.values()) if isinstance(value, dict) else value):
                # Positions name outputs only: `shared=[1]` must not turn part of a tuple input into a setting.
                name = None if key is not None and type(each) is int else each
                items.append(self._read(rows, item, name, (label, each), fill, False, depth + 1))
            return rebuild(value, items)
        elif key is None and not whole:
            raise BatchError(
                f"{self.name!r} must give a row for each input row, as an array or a list, but its {show_label(label)} is "
                f"a {type(value).__name__}; name an output that is not rows in Batch(shared=...)"
            )
        else:
            marker = Whole.__new__(Whole)
            marker.value = value
            if key is not None:
                key.append(setting_key(value))
                if value is not None and not isinstance(value, (int, float, str)):
                    rows.settings = rows.settings or []
                    rows.settings.append(marker)
            return marker
        rows.columns.append(value)
        rows.labels.append(label)
        if rows.fills is not None:
            rows.fills.append(fill)
        return COLUMN

    cdef tuple gather(self, list slices, Py_ssize_t total):
        """The (args, kwargs) of one batch of `total` rows, the last row repeated to make up that number."""
        cdef Slice piece = <Slice>slices[0]
        cdef Rows first = piece.rows
        cdef list columns = []
        cdef Py_ssize_t index
        cdef bint is_lone = len(slices) == 1 and piece.count == first.count == total
        if first.settings is not None and len(slices) > 1:
            _make_settings_common(first, slices[1:])
        if self.on_device and isinstance(first.columns[0], DeviceView):
            slices.sort(key=_address)  # So that the rows of one earlier batch join up again.
        for index in range(len(first.columns) - 1, -1, -1):
            # An upload is a copy already, and a device array that may be read again is marked as shared.
            if is_lone and (self.is_engine or (self.on_device and can_go_to_device(first.columns[index]))):
                columns.append(first.columns[index])
                continue
            pieces = [(piece.rows.columns[index], piece.start, piece.count) for piece in slices]
            padded = first.fills is not None and first.fills[index] is not NO_FILL
            column = first.columns[index]
            if self.on_device and can_go_to_device(column) and (isinstance(column, DeviceView) or (total and not padded)):
                columns.append(Pieces(pieces, total))
                continue
            column = stack_rows(pieces, total, (first.fills[index],) if padded else None)
            # An array is a fresh copy, but the items of a list are the callers' own, and a retry reads them again.
            columns.append(read_only(column) if type(column) is list else column)
        positional, named = first.template
        args = tuple([_fill_in(template, columns, True) for template in <list>positional])
        return args, None if named is None else _fill_in(named, columns, True)

    cdef object own_template(self, Rows result):
        """How a batch's result is built, with one call's copies of the shared outputs."""
        return _copy_wholes(result.template) if self.shared else result.template

    cdef object answer_from(self, Rows result, Py_ssize_t start, Py_ssize_t count):
        """The result of a call that was not split, in memory of its own."""
        if result.is_ours and count == result.count:
            return build_result(result.template, result.columns)
        if result.template is COLUMN:
            return copy_rows(result.columns[0], start, count)
        return build_result(self.own_template(result), [copy_rows(column, start, count) for column in result.columns])


cdef object build_result(template, list columns):
    return columns[0] if template is COLUMN else _fill_in(template, columns[::-1], False)


cdef object _copy_wholes(template):
    cdef Whole marker
    if template is COLUMN:
        return template
    if type(template) is Whole:
        marker = Whole.__new__(Whole)
        marker.value = own_copy((<Whole>template).value)
        return marker
    return rebuild(template, [_copy_wholes(item) for item in (template.values() if isinstance(template, dict) else template)])

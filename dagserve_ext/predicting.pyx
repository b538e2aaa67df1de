"""Calling a predictor, whatever the engine: naming its results, and answering a call of no rows."""

import numpy as np

from dagserve_ext.errors import Error, InputError

cimport numpy as cnp

cnp.import_array()


cdef class PredictorCaller:
    """Calls one predictor on bound arrays. One output comes back as an array, and several as a dict by name."""

    cdef readonly object predictor
    cdef object predict
    cdef tuple names

    def __init__(self, predictor):
        self.predictor = predictor
        self.predict = getattr(predictor, "_compiled_predict", predictor.predict)
        self.names = tuple(predictor.outputs)

    def __call__(self, *arrays):
        outputs = self.predict_no_rows(arrays) if self.has_no_rows(arrays) else self.predict(*arrays)
        if len(outputs) != len(self.names):
            raise Error(f"{type(self.predictor).__name__} gave {len(outputs)} outputs for {list(self.names)}")
        if len(self.names) == 1:
            return outputs[0]
        return {name: outputs[index] for index, name in enumerate(self.names)}

    cdef object predict_no_rows(self, tuple arrays):
        for array, spec in zip(arrays, self.predictor.inputs.values()):
            if spec.shape and spec.shape[0] and array.shape[:1] == (0,):  # Saved for one size, and freed by `batch=`.
                if outputs := self.empty_from_specs(spec.shape[0]):
                    return outputs
        try:
            outputs = self.predict(*arrays)
        except Exception as error:
            # The engine is asked first, because an empty input may have a real answer, such as a count of 0.
            outputs = self.answer_no_rows(arrays, error)
            if outputs is None:
                raise
            return outputs
        return self.with_true_shapes(outputs, arrays)

    cdef bint has_no_rows(self, tuple arrays) except -1:
        for array in arrays:
            if isinstance(array, cnp.ndarray) and (<cnp.ndarray>array).ndim and not (<cnp.ndarray>array).shape[0]:
                break
        else:
            return False
        for array, spec in zip(arrays, self.predictor.inputs.values()):
            if array.ndim and len(array) and (not spec.shape or spec.shape[0] is None):
                return False
        return True

    cdef list with_true_shapes(self, outputs, tuple arrays):
        """Some kernels (oneDNN's convolutions) answer zero rows with the shape of their input."""
        mended = list(outputs)
        learnt = None
        for index, (output, spec) in enumerate(zip(outputs, self.predictor.outputs.values())):
            if np.ndim(output) < 2 or len(output):
                continue
            if spec.shape and None not in spec.shape[1:]:
                mended[index] = np.empty((0, *spec.shape[1:]), output.dtype)
            elif learnt := learnt or self.learn_from_made_up_rows(arrays):
                if learnt[index] is not None and learnt[index].shape[:1] == (0,):
                    mended[index] = learnt[index]
        return mended

    cdef object answer_no_rows(self, tuple arrays, error):
        """Empty outputs for an engine that cannot run zero rows, or None where the outputs are not made of rows."""
        outputs = self.learn_from_made_up_rows(arrays)
        if outputs is None:
            return self.empty_from_specs(None) if isinstance(error, InputError) else None
        if any([output is None for output in outputs]):
            return None
        return outputs if any([output.shape[:1] == (0,) for output in outputs]) else None

    cdef list learn_from_made_up_rows(self, tuple arrays):
        """What each output would be for zero rows, judging by one row and by two. None stands for not knowing."""
        if getattr(self.predictor, "keeps_state", False):
            return None  # Made-up rows would change its later answers.
        try:
            from_one, from_two = self.run_made_up(arrays, 1), self.run_made_up(arrays, 2)
        except Exception:
            return None
        outputs = []
        for one, two in zip(from_one, from_two):
            if one.ndim and two.shape == (2 * len(one), *one.shape[1:]):
                outputs.append(np.empty((0, *one.shape[1:]), one.dtype))
            else:
                outputs.append(one if np.array_equal(one, two) else None)  # Equal, like a detector's anchors.
        return outputs

    cdef object run_made_up(self, tuple arrays, int rows):
        made_up = []
        for array in arrays:
            if array.ndim and not len(array):
                filling = b"0" * rows if array.dtype.kind == "O" else rows - 1
                array = np.full((rows, *array.shape[1:]), filling, array.dtype)
            made_up.append(array)
        return self.predict(*made_up)

    cdef object empty_from_specs(self, rows):
        outputs = []
        for spec in self.predictor.outputs.values():
            if not spec.shape or spec.shape[0] not in (None, rows) or None in spec.shape[1:]:
                return None
            outputs.append(np.empty((0, *spec.shape[1:]), spec.dtype))
        return outputs

"""Steps and SavedModels for the tests of TensorFlow Serving's APIs."""

from typing import Annotated

import numpy as np
import pytest

import dagserve as ds
from tests.checkout import CORPUS
from tests.models.builders import new_session, tf, v1

CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="needs ../shared/corpus")


def save_half_plus(folder, offset):
    """`y = x / 2 + offset` behind a signature of each kind. In examples, a feature `shift` is added to x."""
    with new_session() as session:
        examples = v1.placeholder(tf.string, [None], name="examples")
        features = {"x": tf.io.FixedLenFeature([1], tf.float32), "shift": tf.io.FixedLenFeature([1], tf.int64, [0])}
        parsed = tf.io.parse_example(examples, features)
        x = tf.identity(parsed["x"] + tf.cast(parsed["shift"], tf.float32), name="x")
        y = tf.add(x / 2, offset, name="y")
        labels = tf.tile([["up", "dówn"]], [tf.shape(examples)[0], 1])
        signatures = {
            "serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y}),
            "both": v1.saved_model.predict_signature_def({"x": x}, {"y": y, "negative": -y}),
            REGRESS: v1.saved_model.regression_signature_def(examples, y),
            "labelled": v1.saved_model.classification_signature_def(examples, labels, tf.concat([y, -y], 1)),
            "scores_only": v1.saved_model.classification_signature_def(examples, None, y),
            "labels_only": v1.saved_model.classification_signature_def(examples, labels, None),
        }
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


def from_corpus(name, **options):
    return ds.Model(CORPUS / "models" / name, **options)


def echo(x):
    return x


def echo_all(**inputs):
    return inputs


def taking(dtype):
    def typed(x: Annotated[np.ndarray, ds.TensorSpec(dtype)]):
        return x

    return typed


def giving(**outputs):
    return lambda inputs: outputs

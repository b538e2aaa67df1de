"""A file that was sealed once must open for good. Never seal the sample again: add one for each new format."""

from pathlib import Path

import dagserve as ds
from dagserve.models.storage.sealing import unsealed

SAMPLE = Path(__file__).with_name("adder.v1.sealed")
KEY = bytes(range(32))


def test_format_1_opens():
    assert SAMPLE.read_bytes().startswith(b"DAGSEAL\x01")
    with unsealed(SAMPLE, KEY) as path, ds.Model(path) as model:
        assert model([[0, 1]]).tolist() == [[42, 43]]

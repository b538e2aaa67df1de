"""The examples, run from a shell as a user would."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.checkout import CORPUS, ROOT, python

pytestmark = pytest.mark.timeout(300)

CHECKPOINT = CORPUS / "models" / "mtcnn_checkpoint_rnet"
LIME = 0, 255, 0

needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="needs ../shared/corpus")


def run_example(name, *arguments, cwd):
    return python(ROOT / "examples" / name, *arguments, cwd=cwd, check=False)


def figure(label, result):
    """The first number on the line that starts with `label`."""
    return float(re.search(rf"^{label}: +([\d,.]+)", result.stdout, re.M)[1].replace(",", ""))


def test_read_numbers_trains_once_and_reads_held_out_digits(tmp_path):
    first = run_example("read_numbers.py", "models/digits", cwd=tmp_path)
    second = run_example("read_numbers.py", "models/digits", cwd=tmp_path)

    for result in first, second:
        assert result.returncode == 0, result.stderr
        assert figure("Accuracy", result) > 85
        assert figure("Agreement", result) > 99.9
        assert figure("Batch sizes", result) > 4.6  # A strip alone averages 4.5 digits.
        assert figure("Plain loop", result) > 0 and figure("Pipeline", result) > 0
    assert "Training" in first.stdout and "Training" not in second.stdout
    assert figure("Accuracy", first) == figure("Accuracy", second)
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["digits"]


def test_read_numbers_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")

    result = run_example("read_numbers.py", tmp_path, cwd=tmp_path)

    assert result.returncode != 0
    assert "new or empty folder" in result.stderr and "Traceback" not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def boxes_by_image(result):
    """The boxes that faces.py printed, by the stem of each image's name."""
    reports = re.findall(r"^(.+): \d+ faces?, saved as .+\n((?:  box .+\n)*)", result.stdout, re.M)
    return {Path(path).stem: [json.loads(box) for box in re.findall(r"\[.+\]", lines)] for path, lines in reports}


def overlap(first, second):
    """Intersection over union."""
    shared = np.prod(np.clip(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0, None))
    return shared / (sum(np.prod(np.subtract(box[2:], box[:2])) for box in (first, second)) - shared)


@pytest.fixture(scope="module")
def astronaut_box():
    [face] = json.loads((CORPUS / "cascade.json").read_text())["expected"]["images/astronaut.png"]
    left, top, width, height = face["box"]
    return np.array([left, top, left + width, top + height])


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    """A folder with the astronaut saved in many ways, and the boxes from one run over those and the corpus."""
    folder = tmp_path_factory.mktemp("album")
    with Image.open(CORPUS / "images" / "astronaut.png") as astronaut:
        grey = astronaut.convert("L")
        grey.save(folder / "grey.jpg")
        Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(folder / "grey16.png")
        astronaut.convert("RGBA").save(folder / "rgba.png")
        astronaut.quantize().save(folder / "palette.gif")
        astronaut.convert("CMYK").save(folder / "cmyk.jpg")
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6  # To be turned clockwise for display.
        astronaut.transpose(Image.Transpose.ROTATE_90).save(folder / "sideways.jpg", exif=exif)
        astronaut.resize((1, 1)).save(folder / "dot.png")
        astronaut.resize((300, 20)).save(folder / "sliver.png")
        Image.new("RGB", (64, 64), "white").save(folder / "blank.png")
        Image.fromarray(np.tile(astronaut, (2, 3, 1))).save(folder / "tiled.bmp")
    result = run_example("faces.py", CHECKPOINT, *folder.iterdir(), *(CORPUS / "images").glob("*.png"), cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder, boxes_by_image(result)


@needs_corpus
@pytest.mark.parametrize("image", ["astronaut", "grey", "grey16", "rgba", "palette", "cmyk", "sideways"])
def test_faces_finds_the_astronaut(album, astronaut_box, image):
    [box] = album[1][image]

    assert overlap(box, astronaut_box) > 0.75


@needs_corpus
@pytest.mark.parametrize("image", ["coffee", "chelsea", "dot", "sliver", "blank"])
def test_faces_finds_nobody(album, image):
    assert album[1][image] == []


@needs_corpus
def test_faces_finds_each_astronaut_of_a_tiling(album, astronaut_box):
    boxes = album[1]["tiled"]

    assert len(boxes) == 6
    for row, column in np.ndindex(2, 3):
        assert max(overlap(box, astronaut_box + 512 * np.array([column, row] * 2)) for box in boxes) > 0.75


@needs_corpus
def test_faces_draws_its_boxes(album):
    folder, boxes = album
    [(left, top, right, bottom)] = boxes["astronaut"]
    [copy] = (folder / "marked").glob("*-astronaut.png")

    with Image.open(copy) as marked:
        rows, columns = np.nonzero((np.asarray(marked) == LIME).all(axis=2))

    np.testing.assert_allclose([columns.min(), rows.min(), columns.max(), rows.max()], [left, top, right, bottom], 0, 1)


@needs_corpus
def test_faces_names_the_files_it_cannot_read_and_does_the_rest(tmp_path):
    astronaut = CORPUS / "images" / "astronaut.png"
    (tmp_path / "notes.png").write_text("Buy milk.")
    (tmp_path / "cut.png").write_bytes(astronaut.read_bytes()[:5000])

    result = run_example("faces.py", CHECKPOINT, "notes.png", "cut.png", "absent.png", astronaut, cwd=tmp_path)

    assert result.returncode == 1
    assert "notes.png: not an image" in result.stderr
    assert re.search("^cut.png: .*truncated", result.stderr, re.M)
    assert re.search("^absent.png: .*No such file", result.stderr, re.M)
    assert "Traceback" not in result.stderr
    assert len(boxes_by_image(result)["astronaut"]) == 1


def test_faces_names_a_missing_checkpoint(tmp_path):
    result = run_example("faces.py", "nowhere", "photo.png", cwd=tmp_path)

    assert result.returncode == 1
    assert "nowhere" in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


@needs_corpus
def test_the_face_cascade_agrees_with_a_plain_loop():
    from tests.benchmarks.face_cascade import contenders

    with contenders(CORPUS) as (ours, plain):
        assert [len(faces) for faces in ours()] == [len(faces) for faces in plain()]

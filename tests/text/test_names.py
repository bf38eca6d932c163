import csv

import pytest

from densecap3d.structures.classes import CLASS_OF_NYU40, CLASSES, OTHERS, SCANNET200
from densecap3d.structures.names import class_index


@pytest.mark.parametrize(
    ("label", "classes", "expected"),
    [
        ("Couch", CLASSES, "sofa"),
        ("office_chairs", CLASSES, "chair"),
        ("round table", CLASSES, "table"),
        ("shower curtain", CLASSES, "shower curtain"),
        ("table lamp", CLASSES, None),
        ("sofa", SCANNET200, "couch"),
        ("office chair", SCANNET200, "office chair"),
    ],
)
def test_a_label_finds_its_class(label, classes, expected):
    index = class_index(label, classes)
    assert (None if index is None else classes[index]) == expected


def test_scannet200_maps_as_scannets_own_table_has_it(real_data):
    with (real_data / "scannet/scannetv2-labels.combined.tsv").open() as file:
        nyu40 = {row["raw_category"]: row["nyu40id"] for row in csv.DictReader(file, delimiter="\t")}
    for name in set(SCANNET200) & nyu40.keys():
        expected = CLASSES[CLASS_OF_NYU40[int(nyu40[name])]]
        index = class_index(name, CLASSES)
        assert (name, OTHERS if index is None else CLASSES[index]) == (name, expected)

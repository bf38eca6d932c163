import csv
import io
import json
import os
import random

import pytest

from densecap3d.formats.annotations import read_annotation_file, read_annotations, references
from densecap3d.formats.limits import MAX_TEXT_BYTES
from densecap3d.formats.vocabulary import read_vocabulary
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Annotation

RECORD = {
    "scene_id": "scene0003_00",
    "object_id": "7",
    "object_name": "lamp",
    "description": "a lamp. it's red.",
    "token": ["a", "lamp", ".", "it", "'s", "red", "."],
}
CAPTION = Annotation("scene0003_00", 7, "lamp", tuple(RECORD["token"]))
HEADER = "scan_id,target_id,instance_type,utterance,tokens,dataset\n"
ROW = "scene0003_00,7,lamp,\"The lamp, it's gray\",\"['the', 'grey', 'lamp']\",nr3d\n"


def save(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        [RECORD],
        [RECORD | {"object_id": 7}],
        [RECORD | {"object_id": 7.0, "extra": None}],
        [{key: value for key, value in RECORD.items() if key != "token"}],
        [{key.upper(): value for key, value in RECORD.items()}],
        {"scene0003_00": {"7": {"0": RECORD}}},
        {"scene0003_00|7|lamp": ["sos a lamp . it 's red . eos"]},
        {"scene0003_00|7|lamp": [" sos a lamp . it 's red . eos\n"]},
        {"scene0003_00|7|lamp": ["A lamp. It's red."]},
        {"scene0003_00|7|lamp": {"pred": ["a bed"], "gt": ["sos a lamp . it 's red . eos"]}},
        "\ufeff" + json.dumps([RECORD], indent=1).replace("\n", "\r\n"),
    ],
)
def test_json_forms(tmp_path, content):
    path = save(tmp_path, "légendes 1.json", content)
    assert read_annotations(path) == read_annotations(str(path), "utterance") == [CAPTION]


def test_corpus_keeps_tokens_of_spaces(tmp_path):
    texts = ["a    lamp", "a  lamp", " a lamp  ", ""]
    path = save(tmp_path, "corpus.json", {"s|1|lamp": [f"sos {text} eos" for text in texts]})
    captions = references(read_annotations(path))["s", 1]
    assert [" ".join(tokens) for tokens in captions] == texts
    assert captions[0] == ("a", "  ", "lamp")


def test_table_tokens(tmp_path):
    path = save(tmp_path, "nr3d.csv", HEADER + ROW)
    assert read_annotations(tmp_path) == [Annotation("scene0003_00", 7, "lamp", ("the", "grey", "lamp"))]
    assert read_annotations(path, "utterance")[0].tokens == ("the", "lamp", ",", "it", "'", "s", "gray")
    save(tmp_path, "nr3d.csv", "scan_id,target_id,utterance\ns,1,It's red.")
    assert read_annotations(path)[0].tokens == ("it", "'s", "red", ".")


@pytest.mark.parametrize("tokens", ["given", "utterance"])
@pytest.mark.parametrize(("text", "form"), [("utterance", list), ("caption", str)])
def test_json_with_the_tables_keys_reads_as_the_table(tmp_path, tokens, text, form):
    record = {"scan_id": "scene0003_00", "target_id": 7, "instance_type": "lamp"}
    record |= {text: "The lamp, it's gray", "tokens": form(["the", "grey", "lamp"])}
    table = read_annotation_file(save(tmp_path, "nr3d.csv", HEADER + ROW), tokens)
    assert read_annotation_file(save(tmp_path, "nr3d.json", [record]), tokens) == table


@pytest.mark.parametrize("seed", range(40))
def test_tables_as_people_save_them(tmp_path, seed):
    rng = random.Random(seed)
    words = ["it's", '"', ";", ",", "é", "lamp", "\\"]
    expected = [
        Annotation(f"s{k}", rng.randrange(200), "a b", tuple(rng.choices(words, k=4))) for k in range(5)
    ]
    columns = rng.sample(["scan_id", "target_id", "instance_type", "utterance", "tokens", "extra"], 6)
    text = io.StringIO(newline="")
    style = {"delimiter": rng.choice(",;\t"), "lineterminator": rng.choice(["\n", "\r\n"])}
    writer = csv.writer(text, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), **style)
    writer.writerows(rng.choice([[], [["Nr3D, exported"], []]]))
    writer.writerow(map(rng.choice([str, str.upper, str.title]), columns))
    for note in expected:
        row = {"scan_id": note.scene_id, "target_id": rng.choice([int, float])(note.object_id)}
        row |= {"instance_type": "a b", "utterance": "two\nlines", "tokens": list(note.tokens), "extra": ""}
        writer.writerows([[row[name] for name in columns], *rng.choice([[], [[]], [[""] * 6]])])
    path = save(tmp_path, "nr3d.CSV", rng.choice(["", "\ufeff"]) + text.getvalue())
    assert read_annotations(path) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", "", "empty"),
        ("a.json", [], "no captions"),
        ("a.json", json.dumps([RECORD])[:-9], "cut short"),
        pytest.param("a.json", "[" * 100_000, "not JSON", id="deep"),
        ("a.json", {"word2idx": {"a": 1}}, "neither"),
        ("a.json", [RECORD, 3], "record 2"),
        ("a.json", [RECORD | {"object_id": "7.5"}], "whole number"),
        ("a.json", [RECORD | {"object_id": -1}], "whole number"),
        ("a.json", [RECORD | {"scene_id": None}], "scan's id"),
        ("a.json", [RECORD | {"token": "a lamp"}], "list of strings"),
        ("a.json", [RECORD | {"token": ["a"] * 1001}], "limit of 1,000"),
        ("a.json", [RECORD | {"token": [], "description": "a" * 20_001}], "limit of 20,000"),
        ("a.json", [RECORD | {"token": [], "description": " "}], "text is missing"),
        ("a.csv", HEADER, "no captions"),
        ("a.csv", ROW, "no header"),
        ("a.csv", HEADER + ROW + ROW[:55], "line 3: cut"),
        ("a.csv", HEADER + ROW[:-6], "5 cells"),
        ("a.csv", HEADER + "s,1,lamp,red, round,['red'],nr3d\n", "7 cells"),
        ("a.csv", HEADER + "s,1,lamp,red,print(1),nr3d\n", "not a list"),
        ("a.csv", "scan_id,target_id,Target_ID,utterance\ns,1,2,a", "more than one column"),
    ],
)
def test_bad_files(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_annotations(save(tmp_path, name, content))


def test_other_encodings_and_huge_files_are_refused(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(HEADER + ROW, encoding="utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_annotations(path)
    os.truncate(path, MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="limit"):
        read_annotations(path)


def test_vocabulary(tmp_path):
    table = {"lamp": "4", "pad_": 0, "unk": 1, "sos": 2, "eos": 3}
    assert read_vocabulary(save(tmp_path, "v.json", {"word2idx": table})).words[3:] == ("eos", "lamp")
    for wrong, cause in [
        (table | {"red": 4}, "repeat"),
        (table | {"unk": 2, "sos": 1}, "first"),
        ([], "word2idx"),
    ]:
        with pytest.raises(InputError, match=rf"v\.json.*{cause}"):
            read_vocabulary(save(tmp_path, "v.json", {"word2idx": wrong}))


def test_real_files(real_data):
    assert len(read_annotations(real_data / "scanrefer")) == 173 + 50
    for name in ("scanrefer_1000.json", "nr3d_1000.csv", "sr3d_1000.csv"):
        assert len(read_annotations(real_data / "captions" / name)) == 1000
    path = real_data / "captions/corpus_val.json"
    stored = [text for texts in json.loads(path.read_text()).values() for text in texts]
    assert [f"sos {' '.join(note.tokens)} eos" for note in read_annotations(path)] == stored
    assert len(read_vocabulary(real_data / "weights/ScanRefer_vocabulary.json")) == 3433


def test_captions_of_one_object_are_kept_from_a_file_that_names_any_number(tmp_path):
    targets = [[1], [], [2, 3], ["4"]]
    records = [{"scene_id": "s", "object_ids": ids, "description": "a chair ."} for ids in targets]
    (tmp_path / "a.json").write_text(json.dumps(records))
    with pytest.warns(UserWarning, match=r"a\.json: left out 2 of 4 captions"):
        assert [note.object_id for note in read_annotations(tmp_path / "a.json")] == [1, 4]


def test_a_key_that_json_has_twice_is_refused(tmp_path):
    record = '{"scene_id": "s", "object_id": 1, "description": "a chair", "description": "a bed"}'
    (tmp_path / "a.json").write_text(f"[{record}]")
    with pytest.raises(InputError, match=r"a\.json: an object has the key 'description' twice"):
        read_annotations(tmp_path / "a.json")

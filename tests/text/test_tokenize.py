import json

from densecap3d.text.tokenize import tokenize, tokenize_utterance


def test_words_and_marks():
    text = "It's a \"dark-brown\" desk/table.It isn't 1.5 m wide, is it?"
    expected = "it 's a \" dark - brown \" desk / table . it is n't 1.5 m wide , is it ?"
    assert tokenize(text) == expected.split()


def test_utterance_rule():
    assert tokenize_utterance("It's  the 2nd café!") == ["it", "'", "s", "the", "2nd", "caf", "é", "!"]


def test_agrees_with_scanrefer(real_data):
    for record in json.loads((real_data / "captions/scanrefer_1000.json").read_text()):
        assert tokenize(record["description"]) == [token for token in record["token"] if token.strip()]

import json

import pytest

from densecap3d.text.tokenize import TOKENIZERS, count_prose, tokenize, tokenize_utterance, tokenizer_behind


def test_words_and_marks():
    text = "It's a \"dark-brown\" desk/table.It isn't 1.5 m wide, is it?"
    expected = "it 's a \" dark - brown \" desk / table . it is n't 1.5 m wide , is it ?"
    assert tokenize(text) == expected.split()
    assert tokenize("It\u2019s \u201cred\u201d") == tokenize('It\'s "red"')


def test_scripts_without_spaces_are_split_by_character():
    assert tokenize("红色IKEA椅子。") == ["红", "色", "ikea", "椅", "子", "。"]
    assert tokenize("赤いイス") == list("赤いイス")
    assert tokenize("빨간 의자") == ["빨간", "의자"]
    assert count_prose(["红色椅子", "红 色 椅 子"]) == 1


def test_a_word_is_the_same_in_both_unicode_forms():
    assert tokenize("Tu\u0308r") == tokenize("T\u00fcr") == ["t\u00fcr"]


def test_utterance_rule():
    assert tokenize_utterance("It's  the 2nd café!") == ["it", "'", "s", "the", "2nd", "caf", "é", "!"]


def test_agrees_with_scanrefer(real_data):
    for record in json.loads((real_data / "captions/scanrefer_1000.json").read_text()):
        assert tokenize(record["description"]) == [token for token in record["token"] if token.strip()]


@pytest.mark.parametrize("rule", TOKENIZERS)
def test_a_rule_is_known_by_its_tokens(rule):
    assert tokenizer_behind([TOKENIZERS[rule](text) for text in ("It's red.", "A bed, left")]) == rule


def test_prose_is_told_from_tokens():
    prose = ["A chair", "a chair.", "red, round", "it's red", 'the "bed."', "Été"]
    tokens = ["it 's an l. shaped 2-door <UNK> .", "1.5 m , it;s UNK", ""]
    assert [count_prose([text]) for text in prose + tokens] == [1] * len(prose) + [0] * len(tokens)
    assert count_prose(["a Lego box etc.", "a box."], known={"Lego", "etc."}) == 1


def test_no_scanrefer_token_is_taken_for_prose(real_data):
    for split in ("train", "val"):
        corpus = json.loads((real_data / f"captions/corpus_{split}.json").read_text())
        assert count_prose([text for texts in corpus.values() for text in texts]) == 0

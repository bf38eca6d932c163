import pytest

from densecap3d.structures.prose import sentence


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("this is a brown chair . it is by the desk .", "This is a brown chair. It is by the desk."),
        ("a tall , white door", "A tall, white door."),
        ("it 's the desk 's lamp ; i do n't see it !", "It's the desk's lamp; I don't see it!"),
        ("it ' s an l - shaped sofa / bed ( the left one )", "It's an l-shaped sofa/bed (the left one)."),
        ('a sign that says " exit " is 1.5 m up ,', 'A sign that says "exit" is 1.5 m up.'),
        ("det är en stol i hörnet", "Det är en stol i hörnet."),
        ("一 把 2 米 的 椅 子 。", "一把2米的椅子。"),
        ("", ""),
    ],
)
def test_tokens_become_prose(tokens, expected):
    assert sentence(tokens) == expected

from tests.tiny import built_with_batch, tiny_module

from densecap3d.objectives import SelfCritical


def test_captions_are_searched_without_dropout_and_scored_with_it(rooms, tmp_path, monkeypatch):
    module, batch = built_with_batch(tiny_module("bica"), rooms, tmp_path)
    module.objectives["scst"] = SelfCritical(beams=2, objects=2)
    module.objectives["scst"].setup(dict.fromkeys(batch.caption_keys, (("a", "chair"),)))
    decoder = module.train().network.decoder
    next(decoder.children()).eval()  # as a frozen part is

    def modes():
        return [layer.training for layer in decoder.modules()]

    def watch(name):
        method = getattr(decoder, name)

        def watched(*arguments, **options):
            modes_in[name] = modes()
            return method(*arguments, **options)

        monkeypatch.setattr(decoder, name, watched)

    before, modes_in = modes(), {}
    watch("begin")
    watch("log_probs")
    module.losses(batch, ["scst"])
    assert set(before) == {True, False}
    assert not any(modes_in["begin"])
    assert modes_in["log_probs"] == modes() == before

"""CIDEr-D, BLEU-4 and ROUGE-L together: pycocoevalcap against densecap3d."""

from collections.abc import Callable

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from densecap3d.metrics import Corpus, score_captions


def cases(candidates: dict[str, str], references: dict[str, list[str]]) -> dict[str, Callable[[], object]]:
    """Three jobs that return the same scores. All start from the candidates' strings."""
    wrapped = {key: [candidates[key]] for key in references}
    corpus = Corpus(list(references.values()))

    def pycocoevalcap() -> dict[str, float]:
        return {
            "cider": 100 * Cider().compute_score(references, wrapped)[0],
            "bleu4": 100 * Bleu(4).compute_score(references, wrapped, verbose=0)[0][3],
            "rouge": 100 * Rouge().compute_score(references, wrapped)[0],
        }

    return {
        "pycocoevalcap": pycocoevalcap,
        "densecap3d, from strings": lambda: score_captions(candidates, references),
        "densecap3d, references indexed": lambda: corpus.score([candidates[key] for key in references]),
    }

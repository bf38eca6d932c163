"""Drawing scenes again, to see how much a score owes to their choice."""

import numpy as np

RESAMPLES = 2000


def scene_draws(scenes: int) -> np.ndarray:
    """(RESAMPLES, scenes): how often each scene is drawn. The draws are the same for every model."""
    return np.random.default_rng(0).multinomial(scenes, np.full(scenes, 1 / scenes), RESAMPLES).astype(float)


def interval(draws: np.ndarray) -> dict[str, float]:
    """The range, `low` to `high`, of the middle 95% of the draws."""
    low, high = np.percentile(draws, [2.5, 97.5]).tolist()
    return {"low": low, "high": high}

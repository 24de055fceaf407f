"""hmmlearn's `GMMHMM` with a fast E-step. All use of hmmlearn's private methods is here."""

from typing import Any, Self

import numpy as np
from hmmlearn.hmm import GMMHMM

from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.hmm import FRAMES_PER_BLOCK, Hmm, batch_sequences, compute_powers

# Priors for features of unit variance. They keep a Gaussian or state with no frames finite.
PRIORS = {
    "covars_prior": 0.0,
    "covars_weight": 0.5,
    "weights_prior": 2.0,
    "means_weight": 0.01,
    "transmat_prior": 1.1,
    "startprob_prior": 1.1,
}


class FastGMMHMM(GMMHMM):  # type: ignore[misc]
    """A `GMMHMM` for diagonal covariances, with a vectorised float32 E-step.

    It takes the parameters of `hmmlearn.hmm.GMMHMM`, with two differences: `min_covar` is a floor
    at every iteration, and `init_params=""` skips k-means.

    Examples
    --------
    >>> frames = np.random.default_rng(0).normal(size=(200, 2))
    >>> FastGMMHMM(n_components=2, n_mix=1, random_state=0).fit(frames).means_.shape
    (2, 1, 2)
    """

    covars_: Array

    @classmethod
    def of(cls, hmm: Hmm, **options: Any) -> Self:
        """Convert an `Hmm` to an hmmlearn model, ready to `score`, `sample` or `fit` further.

        Parameters
        ----------
        hmm : Hmm
            The model's arrays, such as a value of an audio model's `bank.hmms`.
        **options
            Keyword arguments of `hmmlearn.hmm.GMMHMM`.

        Examples
        --------
        >>> one = np.ones((1, 1, 1))
        >>> hmm = Hmm(np.ones(1), np.eye(1), np.zeros(1), one[0], means=0 * one, variances=one)
        >>> round(FastGMMHMM.of(hmm).score(np.zeros((1, 1))), 3)
        -0.919
        """
        states, mixtures = hmm.weights.shape
        model = cls(states, mixtures, init_params="", **options)
        model.startprob_, model.transmat_, model.exits_ = hmm.start, hmm.transitions, hmm.exits
        model.weights_, model.means_, model.covars_ = hmm.weights, hmm.means, hmm.variances
        return model

    def to_hmm(self, origin: Array | float = 0.0) -> Hmm:
        """Return the parameters as an `Hmm`, for frames from which `origin` was subtracted."""
        exits = getattr(self, "exits_", np.zeros(self.n_components))
        start, transitions = (np.array(p, float) for p in (self.startprob_, self.transmat_))
        return Hmm(start, transitions, exits, self.weights_, self.means_ - origin, self.covars_)

    def fit(self, X: Array, lengths: Any = None) -> Self:
        try:
            super().fit(X, lengths)
        finally:
            self._blocks: list[tuple[Array, Array]] = []
        return self

    def _init(self, X: Array, lengths: Any = None) -> None:
        if sum(lengths) != len(X) or min(lengths) < 1:
            raise ValueError(f"lengths must be positive and sum to len(X) = {len(X)}")
        if self.init_params:
            super()._init(X, lengths)
        # Centre the frames, because float32 squares lose precision far from the origin.
        self._origin = X.mean(axis=0)
        self._blocks = [
            (compute_powers(frames - self._origin), bounds)
            for frames, bounds in batch_sequences(np.split(X, np.cumsum(lengths)[:-1]))
        ]

    def _check(self) -> None:
        if self.covariance_type != "diag":
            raise ValueError(f"covariance_type must be diag, got {self.covariance_type}")
        super()._check()

    def _compute_log_likelihood(self, X: Array) -> Array:
        origin = self.means_.mean(axis=(0, 1))
        hmm = self.to_hmm(origin)
        blocks = np.split(X, range(FRAMES_PER_BLOCK, len(X), FRAMES_PER_BLOCK))
        logs = np.hstack(
            [hmm.compute_log_likelihoods(compute_powers(block - origin)) for block in blocks]
        )
        return np.ascontiguousarray(logs.T, float)

    def _do_estep(self, X: Array, lengths: Any) -> tuple[dict[str, Any], float]:
        hmm, stats = self.to_hmm(self._origin), self._initialize_sufficient_statistics()
        moments = np.zeros(hmm.coefficients.shape)
        log_likelihood, stats["ends"] = 0.0, np.zeros(self.n_components)
        for powers, bounds in self._blocks:
            alignment = hmm.align(powers, bounds)
            log_likelihood += alignment.log_likelihood
            moments += alignment.gaussians @ powers.T
            stats["trans"] += alignment.transition_counts
            stats["start"] += alignment.states[:, bounds[:-1]].sum(axis=1)
            stats["ends"] += alignment.states[:, bounds[1:] - 1].sum(axis=1)
        features = X.shape[1]
        sums, squares, counts = np.split(
            moments.reshape(*hmm.weights.shape, -1), [features, 2 * features], axis=-1
        )
        stats["post_mix_sum"], stats["post_sum"] = counts[..., 0], counts.sum(axis=(1, 2))
        stats["m_n"] = stats.get("m_n", 0) + sums + counts * self._origin
        # hmmlearn expects second moments about the means from before the update.
        stats["c_n"] = squares - 2 * hmm.means * sums + counts * hmm.means**2
        return stats, log_likelihood

    def _do_mstep(self, stats: dict[str, Any]) -> None:
        super()._do_mstep(stats)
        self.covars_ = np.maximum(self.covars_, self.min_covar)
        self.exits_ = (stats["ends"] + 1e-3) / (stats["post_sum"] + 1)


class FixedIterationMonitor:
    """Replaces hmmlearn's monitor, which warns when priors or the floor lower the likelihood."""

    converged = False

    def _reset(self) -> None: ...

    def report(self, _log_likelihood: float) -> None: ...

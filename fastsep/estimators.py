"""The scikit-learn estimator. It needs ``pip install "fastsep[sklearn]"``."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from joblib import cpu_count
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from fastsep import _checks
from fastsep._axes import has_trailing_channels, resembles_signals
from fastsep._types import Array, Shape
from fastsep.backends.common.workers import limit_workers
from fastsep.banks.base import check_dimensions
from fastsep.banks.codes import Codes
from fastsep.coding.encode import EncodeResult, encode
from fastsep.coding.target import Lowpass
from fastsep.learning.constraints.unit_norm import UNIT_NORM_KINDS
from fastsep.learning.data.source import reject_trailing_stack_axis
from fastsep.learning.learn import learn
from fastsep.learning.options import check_problem_options
from fastsep.learning.partial import Progress, learn_incrementally
from fastsep.learning.problem import DEFAULT_BATCH_PIXELS

_DTYPES = [np.float32, np.float64]


class ConvolutionalDictionaryLearning(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """`learn` and `encode` as a transformer.

    `X` is a stack of signals ``(n, length)``, images ``(n, H, W)`` or volumes, all of one shape.
    With `multichannel` it is ``(n, channels, *spatial_shape)``. NaN and masked values are unknown.
    `transform` gives a sparse row for each: its `n_filters` maps, flattened, and then, unless
    `lowpass` is None, its smooth part, without which `inverse_transform` could not reconstruct it.
    With `pooling` it gives a dense row of one feature for each filter instead, for a classifier.

    Parameters
    ----------
    n_filters, size, lam, kind, method, boundary, lowpass, tol, max_iter : optional
        As in `learn`. `partial_fit` runs the online method, for separable or dense filters.
    multichannel : bool
        Whether each filter spans the channels, which are the first axis of a sample and of `image_shape`.
    positive : bool
        Allow no negative codes.
    pooling : {"max", "mean"}, optional
        The largest or the mean magnitude of each map, which does not depend on where the events are.
    transform_lam : float, optional
        For `transform`, where the default is `lam_`, and for `score`, where it is that of `encode`.
    transform_tol : float
        The `tol` of `encode`.
    image_shape : tuple of int, optional
        The shape of a sample, if the rows of `X` are flattened images.
    random_state : int, RandomState or None
        The seed of the initial filters.
    n_jobs : int, optional
        The thread count, as in joblib; by default the cores that the process may use.

    Attributes
    ----------
    bank_ : Bank
    components_ : array of shape (n_filters, ...)
        The filters.
    lam_ : float
    n_iter_ : int

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> model = ConvolutionalDictionaryLearning(4, 3, image_shape=(8, 8))
    >>> model.fit_transform(load_digits().data).shape
    (1797, 320)
    """

    # The values for pickles that lack these parameters.
    multichannel = False
    positive = False
    pooling: str | None = None

    def __init__(
        self,
        n_filters: int = 36,
        size: int | Sequence[int] = 12,
        lam: float | None = None,
        *,
        kind: str = "separable",
        method: str = "auto",
        boundary: str = "constant",
        lowpass: Lowpass = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        multichannel: bool = False,
        positive: bool = False,
        pooling: str | None = None,
        transform_lam: float | None = None,
        transform_tol: float = 0.05,
        image_shape: Shape | None = None,
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.n_filters = n_filters
        self.size = size
        self.lam = lam
        self.kind = kind
        self.method = method
        self.boundary = boundary
        self.lowpass = lowpass
        self.tol = tol
        self.max_iter = max_iter
        self.multichannel = multichannel
        self.positive = positive
        self.pooling = pooling
        self.transform_lam = transform_lam
        self.transform_tol = transform_tol
        self.image_shape = image_shape
        self.random_state = random_state
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @contextmanager
    def _roll_back_on_error(self) -> Iterator[None]:
        """Validation sets fitted attributes before learning can fail. No attribute is modified in place."""
        attributes = dict(self.__dict__)
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(attributes)
            raise

    def _reject_ambiguous_axes(self, samples: Array) -> None:
        if self.multichannel:
            if samples.ndim < 3 or has_trailing_channels(samples.shape):
                raise ValueError(
                    f"X has shape {samples.shape}, but multichannel=True takes (n, channels, *spatial_shape); "
                    "move the channels to axis 1, or else pass image_shape"
                )
            return
        if has_trailing_channels(samples.shape):
            raise ValueError(
                f"X has shape {samples.shape}, whose last axis looks like channels, but filters act on one channel; "
                "move it to axis 1 and pass multichannel=True, or if it is spatial, pass image_shape"
            )
        reject_trailing_stack_axis(samples, "X", "move the samples to the first axis, or else pass image_shape")
        if samples.ndim == 3 and isinstance(self.size, int | np.integer) and resembles_signals(samples, int(self.size)):
            raise ValueError(
                f"X has shape {samples.shape} and may hold signals with channels; pass multichannel=True or "
                f"reshape it to (n, length) for signals, or pass size=({self.size}, {self.size}) for images"
            )

    def _validate_samples(self, X: ArrayLike, *, reset: bool) -> Array:
        """`X` as a stack. With `reset`, it sets the sample shape, which pickles store as `_shape`."""
        if self.pooling is not None:
            _checks.check_choice(self.pooling, "pooling", ("max", "mean"))
        if np.ma.is_masked(X):
            X = _checks.as_image_array(X, "X")
        # Integers stay, since their working precision depends on their range.
        dtypes = [*_DTYPES, *map(np.dtype, np.typecodes["AllInteger"])]
        samples = validate_data(self, X, reset=reset, allow_nd=True, dtype=dtypes, ensure_all_finite="allow-nan")
        if self.image_shape is not None:
            if math.prod(self.image_shape) != samples[0].size:
                raise ValueError(f"image_shape={self.image_shape} does not fit samples of shape {samples.shape[1:]}")
            samples = samples.reshape(len(samples), *self.image_shape)
        elif reset:
            self._reject_ambiguous_axes(samples)
        if reset:
            self._shape = samples.shape[1:]
        if samples.shape[1:] != self._shape:
            raise ValueError(f"X has samples of shape {samples.shape[1:]}, but those of fit had {self._shape}")
        return samples

    def _get_filter_size(self) -> Shape:
        ndim = len(self._shape) - bool(self.multichannel)
        lengths = self.size if isinstance(self.size, Sequence | np.ndarray) else [self.size] * ndim
        if len(lengths) != ndim:
            raise ValueError(f"size={self.size} does not fit samples of shape {self._shape}; see image_shape")
        return tuple(_checks.check_integer(length, "size") for length in lengths)

    def _get_map_shape(self) -> Shape:
        return self._shape[-self.bank_.ndim :]

    def _get_stack_axes(self) -> Shape:
        """The `channel_axis` of `X`."""
        return (0,) if self.bank_.n_channels is None else (0, 1)

    def _draw_seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(1 << 31))

    def _get_worker_count(self) -> int | None:
        if self.n_jobs is None:
            return None
        n_jobs = _checks.check_integer(self.n_jobs, "n_jobs", -(1 << 31))
        if n_jobs == 0:
            raise ValueError("n_jobs must be a positive or negative integer, or None, not 0")
        return n_jobs if n_jobs > 0 else max(cpu_count() + 1 + n_jobs, 1)

    def _set_fitted_attributes(self, progress: Progress) -> None:
        self._progress = progress
        self.bank_ = progress.bank
        self.lam_ = progress.lam
        self.n_iter_ = progress.iteration_count
        self.components_ = progress.bank.to_dense()

    @property
    def _n_features_out(self) -> int:
        if self.pooling is not None:
            return len(self.bank_)
        low_feature_count = 0 if self.lowpass is None else math.prod(self._shape)
        return len(self.bank_) * math.prod(self._get_map_shape()) + low_feature_count

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn the filters. A call that fails leaves the estimator unchanged."""
        with self._roll_back_on_error():
            samples = self._validate_samples(X, reset=True)
            result = learn(
                list(samples),
                self.n_filters,
                self._get_filter_size(),
                self.lam,
                kind=self.kind,
                method=self.method,
                boundary=self.boundary,
                lowpass=self.lowpass,
                tol=self.tol,
                max_iter=self.max_iter,
                rng=self._draw_seed(),
                positive=self.positive,
                channel_axis=0 if self.multichannel else None,
                multichannel=self.multichannel,
                workers=self._get_worker_count(),
            )
            pixel_count = samples.size // (result.bank.n_channels or 1)
            batch_pixels = min(pixel_count, DEFAULT_BATCH_PIXELS) if self.method == "online" else pixel_count
            seen_pixels = result.n_iter * batch_pixels
            self._set_fitted_attributes(Progress(result.bank, result.lam, result.n_iter, seen_pixels=seen_pixels))
        return self

    def partial_fit(self, X: ArrayLike, y: object = None) -> Self:
        """Take a step of the online learner for each 300,000 pixels of `X`, and at least one.

        `X` counts in proportion to its size. A call that fails leaves the estimator unchanged.
        """
        with self._roll_back_on_error(), limit_workers(self._get_worker_count()):
            previous = getattr(self, "_progress", None)
            samples = self._validate_samples(X, reset=previous is None)
            size = self._get_filter_size()
            check_dimensions(_checks.check_integer(self.n_filters, "n_filters"), size)
            kind = _checks.check_choice(self.kind, "kind", UNIT_NORM_KINDS)
            options = check_problem_options(
                kind, self.lam, self.boundary, multichannel=self.multichannel, positive=self.positive
            )
            progress = learn_incrementally(
                previous, list(samples), self.n_filters, size, options, self.lowpass, self._draw_seed()
            )
            self._set_fitted_attributes(progress)
        return self

    def _encode_samples(self, X: ArrayLike, lam: float | None) -> EncodeResult:
        return encode(
            self._validate_samples(X, reset=False),
            self.bank_,
            lam,
            boundary=self.boundary,
            lowpass=self.lowpass,
            tol=self.transform_tol,
            positive=self.positive,
            channel_axis=self._get_stack_axes(),
            workers=self._get_worker_count(),
        )

    def _pool_codes(self, codes: Codes) -> Array:
        pixel_count = math.prod(self._get_map_shape())
        features = np.zeros((codes.shape[1], len(self.bank_)))
        reduction = np.maximum if self.pooling == "max" else np.add
        reduction.at(features, (codes.positions // pixel_count, codes.filters), np.abs(codes.values, dtype=float))
        return (features if self.pooling == "max" else features / pixel_count).astype(codes.dtype)

    def transform(self, X: ArrayLike) -> Array | sparse.csr_array | sparse.csr_matrix:
        """The codes and the smooth part of each sample, in the CSR type of scikit-learn's ``sparse_interface``.

        With `pooling`, an array of shape ``(n, n_filters)``.
        """
        check_is_fitted(self)
        result = self._encode_samples(X, self.lam_ if self.transform_lam is None else self.transform_lam)
        codes = result.codes
        if self.pooling is not None:
            return self._pool_codes(codes)
        sample_count = codes.shape[1]
        pixel_count = math.prod(self._get_map_shape())
        shape = (sample_count, len(self.bank_) * pixel_count)
        rows, positions = np.divmod(codes.positions, pixel_count)
        columns = codes.filters.astype(np.int64) * pixel_count + positions
        index_dtype = np.int32 if max(*shape, codes.nnz) < 1 << 31 else np.int64  # most estimators refuse int64
        features = sparse.csr_array((codes.values, (rows.astype(index_dtype), columns.astype(index_dtype))), shape)
        if result.low is not None:
            features = sparse.hstack([features, sparse.csr_array(result.low.reshape(sample_count, -1))], "csr")
        return features if get_config()["sparse_interface"] == "sparray" else sparse.csr_matrix(features)

    def _check_is_invertible(self) -> bool:
        if self.pooling is not None:
            raise AttributeError(f"features with pooling={self.pooling!r} hold no positions, so they have no inverse")
        return True

    @available_if(_check_is_invertible)
    def inverse_transform(self, X: Any) -> Array:
        """The samples that rows of `transform` describe, without `pooling`."""
        check_is_fitted(self)
        features = sparse.csr_array(check_array(X, accept_sparse="csr", dtype=_DTYPES))
        sample_count, feature_count = features.shape
        if feature_count != self._n_features_out:
            raise ValueError(f"X has {feature_count} columns, but transform gives {self._n_features_out}")
        pixel_count = math.prod(self._get_map_shape())
        map_feature_count = len(self.bank_) * pixel_count
        maps = features[:, :map_feature_count].tocoo()
        maps.sum_duplicates()
        filters, positions = np.divmod(maps.col.astype(np.int64), pixel_count)
        positions += maps.row.astype(np.int64) * pixel_count
        codes = Codes((len(self.bank_), sample_count, *self._get_map_shape()), filters, positions, maps.data, (0,))
        samples = self.bank_.synthesize(
            codes, self.boundary, channel_axis=self._get_stack_axes(), workers=self._get_worker_count()
        )
        if feature_count > map_feature_count:
            samples += features[:, map_feature_count:].toarray().reshape(samples.shape)
        return samples.reshape(sample_count, -1) if self.n_features_in_ == math.prod(self._shape) else samples

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Minus the mean objective of `encode`, at a lam that does not depend on `lam`, so that scores compare."""
        check_is_fitted(self)
        result = self._encode_samples(X, self.transform_lam)
        return -result.objective / result.codes.shape[1]

"""The arguments `y` and `x` of `fit_chain`: their shapes, their values and their scale."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsep import _checks
from fastsep._axes import has_trailing_channels
from fastsep._types import Array
from fastsep.chains.moments import SignalPair


def _describe_unknown_samples(name: str, kind: str) -> str:
    # With a mask, the normal matrix is no autocorrelation, and each step would need a pass over the images.
    return (
        f"{name} has {kind} samples, but fit_chain needs every sample; fill an image's with fastsep.inpaint, "
        "or set those outside a kernel's support to zero"
    )


def _read_signals(value: Any, name: str, ndim: int | None) -> list[Array]:
    """One array, a list of arrays or a stack, as a list of signals with `ndim` axes. Nothing is copied."""
    items = value if isinstance(value, list | tuple) and value else [value]
    if any(map(np.ma.is_masked, items)):
        raise ValueError(_describe_unknown_samples(name, "masked"))
    if items is value and isinstance(items[0], np.ndarray) and ndim in (None, items[0].ndim):
        signals = [_checks.as_real_array(item, name) for item in items]
    else:
        array = _checks.as_real_array(value, name)
        signals = list(array) if ndim is not None and array.ndim == ndim + 1 else [array]
    for signal in signals:
        if signal.ndim != (ndim or signals[0].ndim) or not 1 <= signal.ndim <= 3:
            raise ValueError(f"{name} has shape {signal.shape}, but the chain has {ndim or '1 to 3'} axes")
    return signals


def read_pairs(y: Any, x: Any, ndim: int | None) -> list[SignalPair]:
    """The pairs, with checked shapes. `ndim` is the chain's number of axes, if its supports are given."""
    outputs = _read_signals(y, "y", ndim)
    if x is None:
        if len(outputs) > 1:
            raise ValueError(f"without x, y must be one kernel with {outputs[0].ndim} axes, not {len(outputs)} of them")
        return [SignalPair(outputs[0])]
    # Only supports with three axes say that such an array is a volume.
    array_shape = outputs[0].shape if isinstance(y, list | tuple) else np.shape(y)
    if ndim != 3 and has_trailing_channels(array_shape):
        raise ValueError(
            f"y has shape {array_shape}, which looks like a colour image, but a chain has one channel; pass the "
            "channels as a list of pairs, or for a volume move its short axis to the front"
        )
    inputs = _read_signals(x, "x", ndim)
    input_shapes = [signal.shape for signal in inputs]
    output_shapes = [signal.shape for signal in outputs]
    if input_shapes != output_shapes:
        raise ValueError(f"x and y must match, but have shapes {input_shapes} and {output_shapes}")
    return list(map(SignalPair, outputs, inputs, strict=True))


def _normalize_signals(signals: Sequence[Array], name: str) -> tuple[list[Array], int]:
    """float64 copies over `2**exponent`, with a peak from 0.5 to 1, and that exponent. The scaling is exact."""
    copies = [np.array(signal, float, order="C") for signal in signals]
    peak = np.max([max(signal.max(), -signal.min()) for signal in copies])
    if math.isnan(peak):
        raise ValueError(_describe_unknown_samples(name, "NaN"))
    if math.isinf(peak):
        raise ValueError(f"{name} holds infinity")
    _, exponent = math.frexp(peak)
    return [np.ldexp(signal, -exponent, out=signal) for signal in copies], exponent


def normalize_pairs(pairs: Sequence[SignalPair]) -> tuple[list[SignalPair], int]:
    """Checked copies with peaks near 1, whose squares cannot overflow, and the exponent for `restore_weight`."""
    outputs, output_exponent = _normalize_signals([pair.y for pair in pairs], "y")
    inputs = [pair.x for pair in pairs if pair.x is not None]
    if not inputs:
        return list(map(SignalPair, outputs)), output_exponent
    inputs, input_exponent = _normalize_signals(inputs, "x")
    if not any(signal.any() for signal in inputs):
        raise ValueError("x is all zero, so y does not determine the kernel")
    return list(map(SignalPair, outputs, inputs, strict=True)), output_exponent - input_exponent


def restore_weight(weight: float, exponent: int) -> float:
    """The weight of a chain that was fitted to normalised pairs, in the units of the original ones."""
    weight_exponent = math.frexp(weight)[1] + exponent
    if weight and not sys.float_info.min_exp <= weight_exponent <= sys.float_info.max_exp:
        raise ValueError(
            f"the chain's weight, about 1e{weight_exponent * math.log10(2):.0f}, has a magnitude outside "
            "the range of float64; rescale y or x"
        )
    return math.ldexp(weight, exponent)

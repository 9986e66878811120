"""Judges what the device did with a case against what the CPU did."""

import cmath

import torch
from torch.testing._comparison import default_tolerances

from tests.opinfo import known
from tests.opinfo.entry import dtype_name
from tests.opinfo.observe import Raised


def tolerance(case, dtype):
    """(rtol, atol): torch.testing's for the dtype, or the entry's own where looser, times the table's factor."""
    own = map(max, default_tolerances(dtype), case.entry.tolerances.get(dtype, (0, 0)))
    factor = max((row.factor for row in known.rows_for(case, known.Looser)), default=1)
    return tuple(factor * bound for bound in own)


def difference(reference, actual, device, notes):
    """One line that says how the outcomes differ, or None. `notes` gets one where the CPU is the less accurate."""
    case, expected = reference.case, reference.outcome
    if isinstance(expected, Raised):
        if not isinstance(actual, Raised):
            return f"did not raise {expected}"
        # Which of its checks meets a wrong dtype first is an accident of each of the CPU's kernels.
        return (
            None if actual.kind is expected.kind or case.casts else f"expected {expected.kind.__name__}, got {actual}"
        )
    if isinstance(actual, Raised):
        return str(actual)
    if elsewhere := actual.result_devices - {device.name}:
        return f"a result is on {elsewhere.pop()}"

    label_all = _labelled if device.reads_values else _labelled_as_they_are
    wanted, got = label_all(case, expected), label_all(case, actual)
    if wanted.keys() != got.keys():
        return f"got {', '.join(got)}; expected {', '.join(wanted)}"
    for label in wanted:
        if known.rows_for(case, known.Wider) and getattr(got[label], "dtype", None) == torch.float32:
            got[label] = got[label].to(wanted[label].dtype)
        if reason := _metadata_difference(wanted[label], got[label]):
            return f"{label}: {reason}"
    if device.reads_values and not reference.is_random and not case.entry.leaves_unwritten:
        for label in wanted:
            if reason := _value_difference(reference, label, wanted[label], got[label], notes):
                return f"{label}: {reason}"
    return _state_difference(case, expected, actual) if device.is_eager else None


def _state_difference(case, expected, actual):
    pairs = list(zip(actual.version_steps, expected.version_steps, strict=True))
    # An op that PyTorch composes counts each write and resize of `out` that its device's kernels make.
    if any((wanted and not got) if case.has_out else got != wanted for got, wanted in pairs):
        return f"the arguments' versions rose by {actual.version_steps}, expected {expected.version_steps}"
    for label, strides in expected.strides.items():
        if actual.strides[label] != strides and not known.rows_for(case, known.OtherStrides):
            return f"{label}: strides {actual.strides[label]}, expected {strides}"
    return None


def _labelled(case, observed):
    results, gradients, storages = observed.results, observed.gradients, observed.storages
    for row in known.rows_for(case, known.NotUnique):
        first = case.sample.args[0].detach()
        if row.picks_elements:
            *values, indices = results
            results = [*values, first[indices], indices.sort().values]
        if row.has_ties and gradients:
            groups = first.flatten().double().unique(return_inverse=True)[1]
            gradients = [_sums_by_group(gradients[0], groups)]
        if row.has_ties or not case.differentiates:
            results = row.invariants(*results)
            storages = [] if case.has_out else storages
    return _by_label(results, gradients, storages)


def _labelled_as_they_are(_case, observed):
    return _by_label(observed.results, observed.gradients, observed.storages)


def _by_label(results, gradients, storages):
    groups = {"result": results, "gradient": gradients, "argument storage": storages}
    return {f"{group} {index}": value for group, values in groups.items() for index, value in enumerate(values)}


def _sums_by_group(gradient, groups):
    return (
        torch.zeros(len(groups), dtype=torch.float64)
        .index_add(0, groups, gradient.flatten().double())
        .to(gradient.dtype)
    )


def _metadata_difference(wanted, got):
    def describe(value):
        if isinstance(value, torch.Tensor):
            return f"{dtype_name(value.dtype)}{list(value.shape)}"
        return type(value).__name__

    return None if describe(wanted) == describe(got) else f"{describe(got)}, expected {describe(wanted)}"


def _value_difference(reference, label, wanted, got, notes):
    if not isinstance(wanted, torch.Tensor):
        return None if _same_python_value(reference.case, wanted, got) else f"{got!r}, expected {wanted!r}"
    if wanted.is_floating_point() or wanted.is_complex():
        rtol, atol = tolerance(reference.case, wanted.dtype)
        wide = torch.complex128 if wanted.is_complex() else torch.float64
        wanted, got = wanted.to(wide), got.to(wide)
        wrong = ~torch.isclose(got, wanted, rtol, atol, equal_nan=True)
        if wrong.any() and (exact := _exact_value(reference, label, wanted.shape)) is not None:
            wrong &= ~torch.isclose(got, exact.to(wide), rtol, atol)
            ours, cpus = (_largest_error(each, exact.to(wide), rtol, atol) for each in (got, wanted))
            if wrong.any() and ours < cpus < torch.inf:
                notes.append(f"{label} is within {ours:.3g}x the tolerance of float64's, and the CPU's {cpus:.3g}x")
                return None
        excess = ((got - wanted).abs() / (atol + rtol * wanted.abs())).nan_to_num(torch.inf, torch.inf)
    else:
        wrong = excess = got != wanted
    if not wrong.any():
        return None

    worst = torch.where(wrong, excess.double(), 0).argmax()
    position = tuple(int(index) for index in torch.unravel_index(worst, wanted.shape))
    margin = (
        f" ({excess[position]:.3g}x the tolerance)"
        if excess.is_floating_point() and excess[position].isfinite()
        else ""
    )
    values = f"{_number(got[position])}, expected {_number(wanted[position])}"
    return f"{int(wrong.sum())}/{wrong.numel()} differ, at {list(position)} {values}{margin}"


def _largest_error(values, exact, rtol, atol):
    """In units of each element's tolerance, so that a large element's rounding excuses no small one."""
    errors = ((values - exact).abs() / (atol + rtol * exact.abs())).nan_to_num(torch.inf, torch.inf)
    return errors.masked_fill(torch.isclose(values, exact, 0, 0, equal_nan=True), 0).max().item()


def _exact_value(reference, label, shape):
    value = _labelled(reference.case, reference.exact).get(label) if reference.exact else None
    return value if isinstance(value, torch.Tensor) and value.shape == shape else None


def _same_python_value(case, wanted, got):
    if not isinstance(wanted, float | complex):
        return wanted == got
    rtol, atol = tolerance(case, case.dtype)
    return cmath.isclose(wanted, got, rel_tol=rtol, abs_tol=atol) or (cmath.isnan(wanted) and cmath.isnan(got))


def _number(element):
    value = element.item()
    return f"{value:.8g}" if isinstance(value, float | complex) else str(value)

"""TorchTPU's ops that prepare ids for the SparseCores. They work on the CPU, and need no device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from systolic.tpu.ops import _sparse_partitions as packing
from systolic.tpu.ops._sparse_partitions import PAD_ID, Partitions

# Each id of a sample has the gain 1 / (the sample's count of ids) ** power.
_POWERS = {"sum": 0, "mean": 1, "sqrtn": 0.5}
_DEFAULT_BUFFER_SIZE = 128
_MOST_MINIBATCHES = 64
_CSR = ("row_pointers", "embedding_ids", "sample_ids", "gains")


def preprocess_sparse_dense_matmul_input(
    input_indices: Tensor,
    input_offsets: Tensor,
    max_ids_per_partition: int,
    max_unique_ids_per_partition: int,
    suggested_coo_buffer_size: int,
    batch_size: int,
    combiner: str,
    local_device_count: int,
    global_device_count: int,
    num_sc_per_device: int,
    sc_simd_width: int,
    hbm_word_size_in_4b: int,
    allow_id_dropping: bool,
    table_name: str,
    enable_minibatching: bool = False,
) -> dict[str, Tensor]:
    """The four tensors that the embedding ops start with, and statistics of the batch before any id was dropped.

    The statistics are `max_ids_per_partition`, `max_unique_ids_per_partition`, `required_buffer_sizes` and
    `dropped_id_count`. The offsets end with the last sample's end. `combiner` is "sum", "mean" or "sqrtn". Without
    `allow_id_dropping`, a batch that exceeds a limit or the buffer raises ValueError.

    With `enable_minibatching` it may exceed the two limits. The cores' rows then follow each other, their pointers
    count from the start of all, and zeros follow to make 64 times as many pointers.
    """
    limits = {
        "max_ids_per_partition": max_ids_per_partition,
        "max_unique_ids_per_partition": max_unique_ids_per_partition,
    }
    _check_positive(**limits, local_device_count=local_device_count, num_sc_per_device=num_sc_per_device)
    if global_device_count < local_device_count:
        raise ValueError(
            f"global_device_count is {global_device_count}, fewer than the {local_device_count} local ones"
        )
    if not {sc_simd_width, hbm_word_size_in_4b} <= {8, 16}:
        raise ValueError(
            f"sc_simd_width and hbm_word_size_in_4b must be 8 or 16, but are {sc_simd_width} and {hbm_word_size_in_4b}"
        )
    if combiner not in _POWERS:
        raise ValueError(f"combiner must be one of {', '.join(_POWERS)}, but is {combiner!r}")
    ids, lengths = _read_samples(input_indices, input_offsets)
    batch = len(lengths) // local_device_count
    if not batch or len(lengths) % (local_device_count * num_sc_per_device):
        raise ValueError(
            f"the {len(lengths)} samples must be a positive multiple of the "
            f"{local_device_count * num_sc_per_device} local SparseCores; add empty samples"
        )
    # TorchTPU documents the first of these, and takes the count from the offsets whichever it is given.
    if batch_size not in (batch, len(lengths), batch * global_device_count):
        raise ValueError(f"batch_size is {batch_size}, but input_offsets has {batch} samples for each device")

    wanted = suggested_coo_buffer_size if suggested_coo_buffer_size > 0 else _DEFAULT_BUFFER_SIZE
    size = packing.round_up(wanted, num_sc_per_device * hbm_word_size_in_4b)
    shards, results, dropped = global_device_count * num_sc_per_device, [], 0
    lengths = lengths.view(local_device_count, batch)
    for own_ids, own_lengths in zip(ids.split(lengths.sum(1).tolist()), lengths, strict=True):
        samples = torch.repeat_interleave(own_lengths)
        gains = own_lengths.double()[samples] ** -_POWERS[combiner]
        entries = packing.partition(own_ids, samples, gains, batch, num_sc_per_device, shards)
        counts, distinct = entries.counts(), entries.counts(entries.is_first_of_id())
        if allow_id_dropping:
            entries = _within(entries, *limits.values())
        elif not enable_minibatching:
            for (name, limit), needed in zip(limits.items(), (counts, distinct), strict=True):
                packing.check_limit(limit, needed, f"{name} of table {table_name!r}")
        csr, left_out = packing.lay_out(
            entries, size, sc_simd_width, hbm_word_size_in_4b, shares_buffer=enable_minibatching
        )
        required = (counts + -counts % hbm_word_size_in_4b).sum(1)
        if left_out and not allow_id_dropping:
            raise ValueError(
                f"suggested_coo_buffer_size of table {table_name!r} is {wanted}, but this batch needs "
                f"{required.sum() if enable_minibatching else required.max() * num_sc_per_device}; raise it"
            )
        dropped += len(own_ids) - int(entries.repeats.sum()) + left_out
        if enable_minibatching:
            csr[0] = F.pad(csr[0], (0, len(csr[0]) * (_MOST_MINIBATCHES - 1)))
        results.append([*csr, counts.amax(0).int(), distinct.amax(0).int(), required.int()])
    joined = zip((*_CSR, *limits, "required_buffer_sizes"), map(torch.cat, zip(*results, strict=True)), strict=True)
    return dict(joined, dropped_id_count=torch.tensor([dropped], dtype=torch.int32, device="cpu"))


def compute_sparse_dense_matmul_stats(
    input_indices: Tensor, input_offsets: Tensor, global_device_count: int, num_sc_per_device: int
) -> tuple[int, int]:
    """The lowest `max_ids_per_partition` and `max_unique_ids_per_partition` that hold one device's batch."""
    _check_positive(global_device_count=global_device_count, num_sc_per_device=num_sc_per_device)
    ids, lengths = _read_samples(input_indices, input_offsets)
    batch, shards = packing.round_up(len(lengths) or 1, num_sc_per_device), global_device_count * num_sc_per_device
    entries = packing.partition(ids, torch.repeat_interleave(lengths), ids, batch, num_sc_per_device, shards)
    return int(entries.counts().max()), int(entries.counts(entries.is_first_of_id()).max())


def _check_positive(**given: int) -> None:
    for name, value in given.items():
        if value <= 0:
            raise ValueError(f"{name} must be positive, but is {value}")


def _read_samples(indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The ids that the offsets cover, and each sample's count of them."""
    if any(each.dtype not in (torch.int32, torch.int64) for each in (indices, offsets)):
        raise TypeError("input_indices and input_offsets must be int32 or int64")
    ids, bounds = (each.cpu().long().flatten() for each in (indices, offsets))
    if not len(bounds) or bounds[0] < 0 or bounds[-1] > len(ids) or (bounds.diff() < 0).any():
        raise ValueError(f"input_offsets must hold each sample's start and the last one's end, within {len(ids)} ids")
    ids = ids[int(bounds[0]) : int(bounds[-1])]
    if len(ids) and (ids.min() < 0 or ids.max() >= PAD_ID):
        raise IndexError(f"the ids run from {ids.min()} to {ids.max()}, but must be from 0 to 2^31 - 2")
    return ids, bounds.diff()


def _within(entries: Partitions, most_ids: int, most_unique_ids: int) -> Partitions:
    """Each partition keeps its lowest ids."""
    is_first = entries.is_first_of_id()
    fits = entries.ranks(torch.ones_like(is_first)) <= most_ids
    return entries.where(fits & (entries.ranks(is_first) <= most_unique_ids))

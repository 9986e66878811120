"""From ordinary ids and tables to the layout of the SparseCores, which docs/sparse-core.md describes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from systolic import _C
from systolic._base.dynamo import assume_constant_result
from systolic._runtime import startup
from systolic.tpu.ops import _sparse_partitions as packing
from systolic.tpu.ops._sparse_partitions import PAD_ID

_SHARD_ROWS_MULTIPLE = 8
# The count of devices over which each length of table was last sharded. Nothing in a part's shape reveals that.
_devices_by_length: dict[int, int] = {}


class PackedBags(NamedTuple):
    """The arguments that `sparse_dense_matmul` and its updates share."""

    csr: tuple[Tensor, ...]
    """`row_pointers`, `embedding_ids`, `sample_ids` and `gains`."""
    limits: tuple[int, int, int]
    """`device_batch_size`, `max_ids_per_partition` and `max_unique_ids_per_partition`."""

    def to(self, device: torch.device | str) -> "PackedBags":
        """The same, on that device."""
        return PackedBags(tuple(each.to(device) for each in self.csr), self.limits)


@assume_constant_result
def sparse_core_count() -> int:
    """For how many SparseCores this device lays embeddings out. One that has none imitates some."""
    startup.start()
    return _C.sparse_cores()


def shard_embedding_table(
    table: Tensor, *, sparse_cores: int | None = None, rank: int | None = None, world_size: int = 1
) -> Tensor:
    """Puts row i in shard i % shards, and pads each shard with zeros to a multiple of 8 rows.

    There is a shard for each core of each of `world_size` devices. The result is those of one rank, one after another.
    It serves an optimizer's state too.
    """
    cores = _cores(sparse_cores)
    shards = _shards(cores, world_size)
    if not table.dim():
        raise ValueError("the table must have rows, but is a scalar")
    if rank is None and world_size > 1:
        raise ValueError(f"each of the {world_size} devices has its own part of the table; pass rank= to say which")
    rank = rank or 0
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but they are {rank} and {world_size}")
    if world_size > 1:
        _devices_by_length[len(table)] = world_size
    rows = packing.round_up(len(table), shards * _SHARD_ROWS_MULTIPLE) // shards
    own = [table[shard::shards] for shard in range(rank * cores, (rank + 1) * cores)]
    return torch.cat([F.pad(each, [0, 0] * (table.dim() - 1) + [0, rows - len(each)]) for each in own])


def unshard_embedding_table(
    table: Tensor, num_embeddings: int, *, sparse_cores: int | None = None, world_size: int = 1
) -> Tensor:
    """Undoes `shard_embedding_table`, given the parts of all the ranks one after another."""
    shards = _shards(_cores(sparse_cores), world_size)
    if not table.dim() or len(table) % shards or not 0 <= num_embeddings <= len(table):
        raise ValueError(f"a table of shape {list(table.shape)} is not {num_embeddings} rows in {shards} shards")
    return table.reshape(shards, len(table) // shards, *table.shape[1:]).transpose(0, 1).flatten(0, 1)[:num_embeddings]


def pack_embedding_bags(
    input: Tensor,  # noqa: A002
    num_embeddings: int,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    max_ids_per_partition: int | None = None,
    max_unique_ids_per_partition: int | None = None,
    sparse_cores: int | None = None,
    world_size: int | None = None,
) -> PackedBags:
    """Packs the arguments of `F.embedding_bag`, with the table's length in place of the table.

    It works on the CPU, and gives tensors on the device of `input`. A limit that is left out is the power of two that
    this batch needs; each new one is a new program. A limit that is too low raises ValueError: no id is dropped.

    With the job's `world_size`, the table is sharded across its devices, and all ranks must give the same limits.
    """
    if world_size is None and (devices := _devices_by_length.get(num_embeddings)):
        raise ValueError(
            f"a table of {num_embeddings} rows was sharded across {devices} devices; pass world_size={devices} if the "
            "ids are for it, and world_size=1 if they are for one on this device alone"
        )
    cores, world_size = _cores(sparse_cores), 1 if world_size is None else world_size
    shards = _shards(cores, world_size)
    if world_size > 1 and None in (max_ids_per_partition, max_unique_ids_per_partition):
        raise ValueError("the ranks must agree on max_ids_per_partition and max_unique_ids_per_partition; give both")
    ids, samples, batch = _entries(input, offsets, include_last_offset)
    if not batch or batch % cores:
        raise ValueError(f"the {batch} bags must be a positive multiple of the {cores} SparseCores; add empty bags")
    if not 0 < num_embeddings < PAD_ID:
        raise ValueError(f"num_embeddings must be positive and below 2^31 - 1, but is {num_embeddings}")
    if len(ids) and (ids.min() < 0 or ids.max() >= num_embeddings):
        raise IndexError(f"the ids run from {ids.min()} to {ids.max()}, but the table has {num_embeddings} rows")
    gains = _weights(per_sample_weights, input, mode)
    if padding_idx is not None:
        if not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx must be one of the table's {num_embeddings} rows, but is {padding_idx}")
        kept = ids != padding_idx % num_embeddings
        ids, samples, gains = ids[kept], samples[kept], gains[kept]
    if mode == "mean":
        gains = gains / samples.bincount()[samples]

    entries, alignment = packing.partition(ids, samples, gains, batch, cores, shards), packing.word_size()
    distinct = entries.counts(entries.is_first_of_id())
    most_ids = _limit(max_ids_per_partition, entries.counts(), "max_ids_per_partition")
    most_unique_ids = _limit(max_unique_ids_per_partition, distinct, "max_unique_ids_per_partition")
    size = cores * shards * packing.round_up(most_ids, alignment)
    (pointers, *rest), _ = packing.lay_out(entries, size, packing.FEWEST_POINTERS, alignment)
    # The dtype tells the ops whose table it is, which the shapes cannot in a small job.
    csr = (pointers if world_size > 1 else pointers.long(), *rest)
    return PackedBags(csr, (batch, most_ids, most_unique_ids)).to(input.device)


def _cores(given: int | None) -> int:
    if given is not None and given not in (1, 2, 4):
        raise ValueError(f"sparse_cores must be 1, 2 or 4, but is {given!r}")
    return given or sparse_core_count()


def _shards(cores: int, world_size: int) -> int:
    if world_size < 1:
        raise ValueError(f"world_size must be positive, but is {world_size}")
    return cores * world_size


def _entries(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, Tensor, int]:
    """The ids, the bag of each, and the count of bags."""
    if any(each is not None and each.dtype not in (torch.int32, torch.int64) for each in (ids, offsets)):
        raise TypeError("input and offsets must be int32 or int64")
    if ids.dim() == 2 and offsets is None:
        lengths = torch.full((len(ids),), ids.shape[1], device="cpu")
    elif ids.dim() == 1 and offsets is not None and offsets.dim() == 1:
        bounds = F.pad(offsets.cpu().long(), (0, int(not include_last_offset)), value=len(ids))
        lengths = bounds.diff()
        if not len(lengths) or bounds[0] != 0 or bounds[-1] != len(ids) or (lengths < 0).any():
            raise ValueError(f"offsets must start at 0, never fall, and divide up all the {len(ids)} ids")
    else:
        raise ValueError("input must be a matrix with no offsets, or a vector with a vector of offsets")
    return ids.cpu().long().flatten(), torch.repeat_interleave(lengths), len(lengths)


def _weights(given: Tensor | None, ids: Tensor, mode: str) -> Tensor:
    if mode not in ("sum", "mean"):
        raise ValueError(f'mode must be "sum" or "mean", but is {mode!r}')
    if given is None:
        return torch.ones(ids.numel(), dtype=torch.float64, device="cpu")
    if mode != "sum" or given.shape != ids.shape:
        raise ValueError(f'per_sample_weights need mode="sum" and the shape of input, {list(ids.shape)}')
    if given.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("per_sample_weights get no gradient here; detach them, or use F.embedding_bag")
    return given.cpu().double().flatten()


def _limit(given: int | None, counts: Tensor, name: str) -> int:
    if given is None:
        return max(1 << (int(counts.max()) - 1).bit_length(), 8)
    packing.check_limit(given, counts, name)
    return given

"""Cache keys: hashes of every input of a run or a score, so that a study reuses only results that are up to date.

They omit the library's version, which the study appends to them. Results of another version can therefore be found.
"""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from tasksuite.core.hashing import hash_content
from tasksuite.families.user_data.capabilities import HasMetadata
from tasksuite.protocol import Family, get_base_family, get_capability, get_checksum
from tasksuite.runs import factory, provenance
from tasksuite.runs.fingerprints import compute_fingerprint
from tasksuite.runs.provenance import Signatures
from tasksuite.runs.records import serialize_options
from tasksuite.sampling.pool_family import PoolBacked
from tasksuite.wrappers.chain import get_family_options
from tasksuite.wrappers.cross_domain import CrossDomainWrapper


def hash_values(*values: Any) -> str:
    """Return a hash of options, names and other JSON values."""
    return hash_content(json.dumps(serialize_options({"values": values}), sort_keys=True))


def hash_signatures(signatures: Signatures) -> str:
    """Return a hash of the user's code that `signatures` describe."""
    return hash_values({component: signature.model_dump() for component, signature in signatures.items()})


def hash_options(group: str, options: Mapping[str, Any]) -> str:
    """Return a hash of `options` and of the code and input files that they name."""
    signatures = provenance.sign_options(group, options)
    return hash_values(dict(options), hash_signatures(signatures), provenance.hash_named_inputs(group, options))


def list_model_revisions(model: nn.Module) -> list[list[int]]:
    """Return the revisions of the frozen pretrained networks in `model`. A hub can change the weights under a name."""
    return [buffer.tolist() for name, buffer in model.named_buffers() if name.endswith(".revision")]


def compute_split_checksums(family: Family, split: str) -> list[int] | str:
    """Return the checksums of the pools of `split`, or for a family without pools a fingerprint of its episodes."""
    known_splits = family.splits + family.extra_splits
    pools = []
    pool_family = get_capability(family, PoolBacked)
    if pool_family is not None and split in known_splits:
        pools.append(pool_family.pool(split))
    cross_domain = get_capability(family, CrossDomainWrapper)
    if cross_domain is not None:
        pools.append(cross_domain.get_query_pool(split))
    if pools:
        return [pool.checksum for pool in pools]
    return compute_fingerprint(family, split if split in known_splits else known_splits[0])


def _compute_metadata_checksum(family: Family) -> str:
    """Return the checksum of the splits and fitted preprocessing of a user's data set, or "" for another family."""
    dataset = get_capability(family, HasMetadata)
    return "" if dataset is None else dataset.metadata.compute_checksum()


def _hash_configuration(family: Family, split: str) -> str:
    return hash_values(
        factory.get_family_name(family),
        family.version,
        split,
        hash_options("family", get_family_options(family)),
        hash_signatures(provenance.sign_family(family)),
        _compute_metadata_checksum(family),
    )


def hash_family(family: Family, split: str) -> str:
    """Return a hash of the options, code and data that determine the episodes of `split`."""
    checksums = compute_split_checksums(family, split)
    return hash_values(_hash_configuration(family, split), checksums, get_checksum(family))


class FamilyHashCache:
    """Memoizes `hash_family` while a study is planned, as every learner is tested on the same families."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[object, ...], str] = {}

    def get_hash(self, family: Family, split: str) -> str:
        """Return `hash_family(family, split)`."""
        options = get_family_options(family)
        object_ids = tuple(id(value) for value in options.values() if not provenance.is_json_value(value))
        options_hash = hash_values(options, split, _compute_metadata_checksum(family))
        key = (type(get_base_family(family)), object_ids, options_hash)
        if key not in self._hashes:
            self._hashes[key] = hash_family(family, split)
        return self._hashes[key]

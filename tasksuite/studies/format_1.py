"""Finds the runs and scores that a study stored in format 1.

Their names are hashes of the options and preprocessing of that release, so they are matched by their content. Format 1
hashed no imported module and no description table, so a result is reused only if it is newer than the user's files.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from tasksuite.core import atomic_io, registry
from tasksuite.core.errors import UsageError
from tasksuite.core.hashing import hash_content
from tasksuite.core.local_modules import list_imported_files
from tasksuite.core.versions import get_code_hash
from tasksuite.data import hash_model_directory
from tasksuite.families.user_data.capabilities import HasMetadata
from tasksuite.families.user_data.image_preprocessor import ImagePreprocessor
from tasksuite.options import GROUPS, replace_options
from tasksuite.protocol import get_capability, get_checksum
from tasksuite.readers.image_files import compute_cache_key
from tasksuite.runs import factory, migrations, records
from tasksuite.runs.cache_keys import compute_split_checksums
from tasksuite.runs.fingerprints import compute_fingerprint
from tasksuite.runs.migrations import JsonObject
from tasksuite.runs.records import Record, serialize_options
from tasksuite.studies.definition import Study, Variant
from tasksuite.studies.jobs import Evaluation, Job
from tasksuite.studies.plan import StudyCandidate
from tasksuite.studies.store import StudyStore
from tasksuite.training.checkpoints import list_differing_options
from tasksuite.wrappers.chain import get_family_options

_ROW_IDENTITY = ("family", "learner", "trained_on", "seed", "split", "ways", "shots")


class Format1Run(NamedTuple):
    directory: Path
    record: Record
    is_resumable: bool = False  # Whether this version builds the same family, and so can train or score it further.


class _ScoreFile(NamedTuple):
    path: Path
    row: JsonObject  # the first result row


def _compute_digest(*values: Any) -> str:
    """Hash `values` as storage format 1 did for its keys, including the content of any files that they name."""

    def expand_value(value: Any) -> Any:
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return {key: expand_value(item) for key, item in items}
        model_directory = registry.get_model_directory(value)
        if model_directory:
            return [value, hash_model_directory(model_directory)]
        references = registry.split_mixture_name(value) if ".py:" in str(value) else []
        files = map(registry.get_reference_file, references)
        return [value, *(hash_content(file.read_bytes(), length=64) for file in files if file and file.is_file())]

    expanded_values = expand_value(serialize_options({"parts": values}))
    return hash_content(json.dumps(expanded_values, sort_keys=True))


def _compute_score_key(job: Job, evaluation: Evaluation, run: Format1Run | None, row: JsonObject) -> str:
    """Return the name that storage format 1 gave to the score file of `evaluation`, if its data are unchanged."""
    dataset = get_capability(evaluation.cell, HasMetadata)
    family_name = factory.get_family_name(evaluation.cell)
    metadata_checksum = dataset.metadata.compute_checksum() if dataset is not None else ""
    if run and family_name in run.record.facts:
        unmigrated_record = json.loads((run.directory / records.RECORD_FILE).read_bytes())
        metadata_checksum = compute_cache_key([to_json(unmigrated_record["facts"][family_name]).decode()])[:8]
    options_key = _compute_digest(family_name, row["family_options"], evaluation.split, metadata_checksum)
    data = [
        family_name,
        row["family_version"],
        "",
        compute_split_checksums(evaluation.cell, evaluation.split),
        get_checksum(evaluation.cell),
    ]
    evaluation_key = _compute_digest(
        _compute_digest(options_key, data), evaluation.episode_count, evaluation.option_overrides
    )
    if run:
        return _compute_digest(run.directory.name, evaluation_key)
    return _compute_digest(
        _compute_digest(factory.get_learner_name(job.learner), "", row["learner_options"]), evaluation_key
    )


def _list_named_files(value: object) -> Iterable[Path]:
    """Return the code or data files that a name or an option refers to."""
    code_file = registry.get_reference_file(value)
    if code_file:
        return list_imported_files(code_file.resolve())
    if not (isinstance(value, str) and Path(value).is_absolute() and os.path.exists(value)):  # noqa: PTH110
        return ()
    return [Path(value), *Path(value).rglob("*")]


def _has_stored_code(job: Job) -> bool:
    """Return whether all code of the job is registered or in a file. A notebook's definitions cannot be verified."""
    families = [family for family in job.mixture.members if get_capability(family, HasMetadata) is None]
    names = [factory.get_learner_name(job.learner), *map(factory.get_family_name, families)]
    registered_names = {*registry.TARGETS["learner"], *registry.TARGETS["family"]}
    return all(name in registered_names or registry.get_reference_file(name) for name in names)


def _list_ignored_options(job: Job) -> set[str]:
    """Return the names of the options in which a stored result may differ from `job`."""
    return {"adapter_version", *(key.rpartition(".")[2] for key in job.unused_keys)}


class Format1Index:
    """The format-1 runs and scores in a study's directory.

    Attributes:
        has_changed_episodes: Whether `find_scores` has returned scores of episodes that this version does not sample.
    """

    def __init__(self, store: StudyStore, is_reopened: bool) -> None:
        """Index the directory of `store`.

        `is_reopened` says that the directory's own `study.toml` is being run. Scores are then reused even if this
        version samples other episodes from the same data.
        """
        self.has_changed_episodes = False
        self._is_reopened = is_reopened
        self._modification_times: dict[str, int] = {}
        self._runs: list[Format1Run] = []
        self._score_files: dict[tuple[object, ...], list[_ScoreFile]] = defaultdict(list)
        for path in sorted(
            store.directory.glob(f"runs/*/{records.RECORD_FILE}"), key=lambda path: -path.stat().st_mtime_ns
        ):
            with suppress(UsageError):
                record = records.read_record(path.parent)
                if not get_code_hash(record.version):
                    self._runs.append(Format1Run(path.parent, record))
        for path in store.list_score_files():
            if "-" not in path.stem:
                with suppress(atomic_io.CorruptFileError):
                    row = json.loads(atomic_io.load_tensors(path)[1])["rows"][0]
                    self._score_files[tuple(row[name] for name in _ROW_IDENTITY)].append(_ScoreFile(path, row))

    def _is_newer_than_inputs(self, path: Path, values: Iterable[object]) -> bool:
        """Return whether `path` was written after the last change to the files that `values` name."""
        for value in values:
            if not isinstance(value, str):
                continue
            if value not in self._modification_times:
                files = [file for file in _list_named_files(value) if file.is_file()]
                self._modification_times[value] = max((file.stat().st_mtime_ns for file in files), default=0)
            if self._modification_times[value] > path.stat().st_mtime_ns:
                return False
        return True

    @property
    def has_results(self) -> bool:
        """Whether the directory holds any run or score of format 1."""
        return bool(self._runs or self._score_files)

    def _list_cropped_paths(self) -> set[str]:
        """Return the paths of the image data sets that stored runs or scores read with `fit=crop`."""
        paths = {
            name
            for run in self._runs
            for name, metadata in run.record.facts.items()
            if isinstance(metadata.inputs, ImagePreprocessor) and metadata.inputs.fit == "crop"
        }
        for score_file in chain.from_iterable(self._score_files.values()):
            options = score_file.row["family_options"]
            path = Path(options.get("path") or "")
            if options.get("fit") == "crop" and path.is_absolute() and (path.is_dir() or path.suffix == ".zip"):
                paths.add(str(path))
        return paths

    def pin_defaults(self, study: Study) -> Study:
        """Return `study` with `family.fit=crop`, the default of format 1, for the images that have stored results."""
        cropped_paths = self._list_cropped_paths()
        variants = dict(study.variants)
        for name in (*study.families, *study.test_on):
            variant = variants.get(name, Variant())
            keys = [*study.options, *study.sweep, *variant.options, *variant.sweep]
            base = study.get_variant(name).base
            if not isinstance(base, str) or any(key.endswith(".fit") for key in keys):
                continue
            members = registry.split_mixture_name(base)
            for member in members:
                if str(Path(member).expanduser().resolve()) in cropped_paths:
                    key = f"family.{registry.get_display_name(member)}.fit" if len(members) > 1 else "family.fit"
                    variant = replace(variant, options=variant.options | {key: "crop"})
                    variants[name] = variant
        return replace(study, variants=variants)

    def find_run(self, candidate: StudyCandidate, job: Job) -> Format1Run | None:
        """Return the newest run that has the options of `job` and is newer than its files."""
        if not self._runs or candidate.record is None or not _has_stored_code(job):
            return None
        record = candidate.record.model_copy(update={"train": candidate.record.train | {"seed": job.seed}})
        names = [*registry.split_mixture_name(record.family), *record.get_settings().values()]
        ignored_names = _list_ignored_options(job)
        has_in_memory_data = any(metadata.content for metadata in record.facts.values())
        for run in self._runs:
            differing_keys = list_differing_options(run.record, record)
            is_resumable = not differing_keys and run.record.data == record.data
            # The other keys are the family's version and the checksums of its splits and preprocessing.
            option_keys = [key for key in differing_keys if key.partition(".")[0] in GROUPS]
            is_same_request = all(key.rpartition(".")[2] in ignored_names for key in option_keys)
            is_match = is_resumable or (is_same_request and not has_in_memory_data)
            if is_match and self._is_newer_than_inputs(run.directory / records.RECORD_FILE, names):
                return run._replace(is_resumable=is_resumable)
        return None

    def _list_matching_files(self, job: Job, evaluation: Evaluation, run: Format1Run | None) -> list[_ScoreFile]:
        """Return the score files in storage format 1 that may hold the results of `evaluation`.

        A file matches if it has the same family, learner, training family, seed, split, ways, shots, episode count and
        effective options, and is newer than the user's code and data. The family's version must match too, unless the
        directory's own `study.toml` is being run.
        """
        family_name = factory.get_family_name(evaluation.cell)
        learner_name = factory.get_learner_name(job.learner)
        trained_on = registry.get_display_name(run.record.family) if run else None
        identity = (
            registry.get_display_name(family_name),
            registry.get_display_name(learner_name),
            trained_on,
            job.seed,
            evaluation.split,
        )
        score_files = self._score_files.get((*identity, *evaluation.cell.size), ())
        if not score_files:
            return []
        family_options = serialize_options(get_family_options(evaluation.cell))
        learner_options = serialize_options(
            replace_options(evaluation.learner_options, evaluation.option_overrides, "learner")
        )
        names = [family_name, learner_name, *family_options.values(), *learner_options.values()]
        ignored_names = _list_ignored_options(job) - evaluation.option_overrides.keys()
        dataset = get_capability(evaluation.cell, HasMetadata)
        if dataset is not None and not isinstance(dataset.metadata.inputs, ImagePreprocessor):
            ignored_names.add("fit")
        max_episodes = evaluation.cell.get_split_info(evaluation.split).max_episodes
        episode_count = min(evaluation.episode_count, max_episodes or evaluation.episode_count)
        return [
            _ScoreFile(path, row)
            for path, row in score_files
            if row["episodes"] == episode_count
            and (self._is_reopened or row["family_version"] == evaluation.cell.version)
            and ignored_names.issuperset(migrations.list_differing_keys(row["family_options"], family_options))
            and ignored_names.issuperset(migrations.list_differing_keys(row["learner_options"], learner_options))
            and self._is_newer_than_inputs(path, names)
        ]

    def _has_indistinguishable_run(self, run: Format1Run) -> bool:
        """Return whether another run has the same family, learner and seed as `run`, as in a sweep of `train.lr`.

        The score files of two such runs cannot be told apart by their content.
        """
        identities = [
            (
                registry.get_display_name(other.record.family),
                registry.get_display_name(other.record.learner),
                other.record.train["seed"],
            )
            for other in (run, *self._runs)
        ]
        return identities.count(identities[0]) > 2

    def find_scores(self, job: Job, evaluation: Evaluation, run: Format1Run | None) -> str | None:
        """Return the key of the evaluation's score file, given the result of `find_run` (None if untrained)."""
        if not self._score_files or not _has_stored_code(job):
            return None
        score_files = self._list_matching_files(job, evaluation, run)
        for path, row in score_files:
            if path.stem == _compute_score_key(job, evaluation, run, row):
                return path.stem
        if len(score_files) != 1 or (run and self._has_indistinguishable_run(run)):
            return None
        path, row = score_files[0]
        if row["fingerprint"] == compute_fingerprint(evaluation.cell, evaluation.split):
            return path.stem
        self.has_changed_episodes |= self._is_reopened
        return path.stem if self._is_reopened else None

"""Copies the code and data files that jobs need from the Ray driver to its workers, and translates their paths.

A worker stores each file under one staging directory, at the file's absolute path on the driver. A path is therefore
translated by adding or removing that prefix.

The files go through Ray's object store, not `runtime_env`. A `runtime_env` package is limited to 512 MiB
(`GCS_STORAGE_MAX_SIZE` in Ray 2.61), whereas each file or directory here may have up to 2 GiB.
"""

import io
import json
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from tasksuite import data
from tasksuite.core import atomic_io, module_loader, registry
from tasksuite.core.local_modules import list_imported_files
from tasksuite.families.user_data.capabilities import HasExamples
from tasksuite.protocol import get_capability
from tasksuite.readers.image_files import compute_cache_key, compute_file_signature
from tasksuite.runs import factory, records
from tasksuite.studies.jobs import Job
from tasksuite.wrappers.chain import get_family_options

MAX_STAGED_BYTES = 2**31  # A larger file or directory is not copied, and must exist at the same path on every node.
_CACHE_SUBDIRECTORY = "carried"
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def _iter_names_and_option_values(job: Job) -> Iterator[Any]:
    """Yield every value of `job` that may refer to a file."""
    yield factory.get_learner_name(job.learner)
    yield from job.options.values()
    for family in (*job.mixture.members, *(evaluation.cell for evaluation in job.evaluations)):
        yield factory.get_family_name(family)
        yield from get_family_options(family).values()
    start_directory = job.options.get("train.start")
    if start_directory:
        start_record = records.read_record(Path(start_directory))
        for record in (start_record, *start_record.earlier):
            yield from record.get_settings().values()
    for evaluation in job.evaluations:
        yield from evaluation.option_overrides.values()


def list_code_files(jobs: Iterable[Job]) -> set[Path]:
    """Return the Python files that the jobs name as a family, a learner or an option."""
    names = {value for job in jobs for value in _iter_names_and_option_values(job) if isinstance(value, str)}
    return {file.resolve() for file in map(registry.get_reference_file, names) if file}


def _list_required_paths(jobs: list[Job]) -> set[Path]:
    """Return the paths that options name, the images that tables list, and the modules that code files import."""
    paths = set()
    values = {value for job in jobs for value in _iter_names_and_option_values(job) if isinstance(value, str | Path)}
    for value in values:
        path = registry.get_reference_file(value) or registry.get_model_directory(value) or Path(value)
        # `os.path.exists` does not raise for text that is too long to be a path.
        if (path.is_absolute() or path.suffix == ".py") and os.path.exists(path):  # noqa: PTH110
            paths.add(path.resolve())
    datasets = [get_capability(evaluation.cell, HasExamples) for job in jobs for evaluation in job.evaluations]
    for dataset in {id(dataset): dataset for dataset in datasets}.values():
        if dataset is not None and dataset.is_tabular and dataset.examples.kind == "files":
            paths.update(Path(os.path.normpath(str(image_path))) for image_path in dataset.examples.inputs)
    loaded_sources = module_loader.get_loaded_sources()
    for file in list_code_files(jobs):
        paths.update(list_imported_files(file), loaded_sources.get(file, ()))
    return paths


@contextmanager
def _set_items_temporarily(mapping: MutableMapping[str, str], items: Mapping[str, str]) -> Iterator[None]:
    previous_items = {key: mapping[key] for key in items if key in mapping}
    mapping.update(items)
    try:
        yield
    finally:
        for key in items.keys() - previous_items.keys():
            del mapping[key]
        mapping.update(previous_items)


class _StagedFile(NamedTuple):
    content: bytes
    modification_time_ns: int


@dataclass(frozen=True)
class StagedFiles:
    """The driver's files and registered names that a set of jobs needs.

    Attributes:
        files: Each file, by its absolute path on the driver.
        roots: The files and directories that the jobs refer to.
        cache_key: A hash of the paths and signatures of `files`.
        data_root: The driver's `$TASKSUITE_DATA`, if the data sets in use from it are all included.
        registry_targets: The driver's registered families and learners.
    """

    files: dict[str, _StagedFile]
    roots: frozenset[str]
    cache_key: str
    data_root: str | None
    registry_targets: dict[registry.Kind, dict[str, str]]

    @classmethod
    def from_jobs(
        cls, jobs: list[Job], dataset_directories: frozenset[Path], report_warning: Callable[[str], None]
    ) -> StagedFiles:
        """Read the files that `jobs` need.

        Args:
            jobs: The jobs.
            dataset_directories: The directories under `$TASKSUITE_DATA` that their families read.
            report_warning: Called with a message for each path that exceeds `MAX_STAGED_BYTES`.
        """
        roots: set[Path] = set()
        paths: set[Path] = set()
        for root in _list_required_paths(jobs) | dataset_directories:
            root_files = [path for path in (root, *root.rglob("*", recurse_symlinks=True)) if path.is_file()]
            if sum(path.stat().st_size for path in root_files) > MAX_STAGED_BYTES:
                report_warning(
                    f"{root} exceeds {MAX_STAGED_BYTES >> 30} GiB and is not sent. It must exist at that path on "
                    "every machine."
                )
            elif root_files:
                roots.add(root)
                paths.update(root_files)
        has_datasets = bool(dataset_directories) and roots.issuperset(dataset_directories)
        return cls(
            files={str(path): _StagedFile(path.read_bytes(), path.stat().st_mtime_ns) for path in paths},
            roots=frozenset(map(str, roots)),
            cache_key=compute_cache_key(sorted((path, compute_file_signature(path)) for path in paths)),
            data_root=str(data.get_data_root()) if has_datasets else None,
            registry_targets=registry.TARGETS,
        )

    @contextmanager
    def install_on_worker(self) -> Iterator[PathTranslator]:
        """Write the files to this machine's cache, and point `$TASKSUITE_DATA` and the registry at them until exit."""
        directory = data.get_cache_directory() / _CACHE_SUBDIRECTORY / self.cache_key

        def write_files() -> tuple[dict[str, Any], str]:
            for driver_path, file in self.files.items():
                path = Path(f"{directory}{driver_path}")
                atomic_io.write_file(path, file.content)
                os.utime(path, ns=(file.modification_time_ns, file.modification_time_ns))
            return {}, ""

        # The empty cache entry and its lock ensure that the files are written once per machine.
        data.load_cached_tensors(f"{_CACHE_SUBDIRECTORY}-{self.cache_key}", write_files)
        translator = PathTranslator(str(directory), self.roots)
        with ExitStack() as stack:
            if self.data_root:
                variables = {"TASKSUITE_DATA": f"{directory}{self.data_root}"}
                stack.enter_context(_set_items_temporarily(os.environ, variables))
            for kind, targets in self.registry_targets.items():
                worker_targets = {name: translator.to_worker_path(target) for name, target in targets.items()}
                stack.enter_context(_set_items_temporarily(registry.TARGETS[kind], worker_targets))
            yield translator


@dataclass(frozen=True)
class PathTranslator:
    """Converts between the driver's paths under `roots` and their copies under a worker's `staging_directory`."""

    staging_directory: str
    roots: frozenset[str]

    def to_worker_path(self, text: str) -> str:
        """Translate a staged path, `path.py:name` reference or `HUB:path` model. Other text is returned unchanged."""
        hub_prefix = next((f"{hub}:" for hub in registry.HUBS if text.startswith(f"{hub}:")), "")
        location = text.removeprefix(hub_prefix)
        path = str(registry.get_reference_file(text) or location)
        if path in self.roots or any(str(parent) in self.roots for parent in Path(path).parents):
            return hub_prefix + self.staging_directory + location
        return text

    def to_worker_json(self, document: str) -> str:
        """Apply `to_worker_path` to every string of a JSON document."""
        return _JSON_STRING.sub(lambda match: json.dumps(self.to_worker_path(json.loads(match[0]))), document)

    def to_driver_text(self, text: str) -> str:
        """Remove the staging directory from every path in JSON or plain text."""
        escaped_directory = json.dumps(self.staging_directory)[1:-1]
        return text.replace(escaped_directory, "").replace(self.staging_directory, "")

    def deserialize_job(self, content: bytes) -> Job:
        """Invert `serialize_job`, translating the job's paths to this worker's."""
        job: Job = _JobUnpickler(content, self).load()
        return job


class _JobPickler(cloudpickle.Pickler):
    """Writes each path as a persistent ID, which `_JobUnpickler` translates."""

    def persistent_id(self, value: Any) -> tuple[bytes, bool] | None:
        """Return the bytes of a `Path` or path-like string, and whether it is a `Path`, for a worker to translate."""
        if isinstance(value, Path) or (type(value) is str and "/" in value):
            return str(value).encode(errors="surrogatepass"), isinstance(value, Path)
        return None


class _JobUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, translator: PathTranslator) -> None:
        super().__init__(io.BytesIO(content))
        self._translator = translator

    def persistent_load(self, persistent_id: tuple[bytes, bool]) -> str | Path:
        encoded_text, is_path = persistent_id
        text = self._translator.to_worker_path(encoded_text.decode(errors="surrogatepass"))
        return Path(text) if is_path else text


def serialize_job(job: Job) -> bytes:
    """Pickle `job` so that `PathTranslator.deserialize_job` can translate its paths."""
    buffer = io.BytesIO()
    _JobPickler(buffer).dump(job)
    return buffer.getvalue()


def read_translated_files(
    paths: Iterable[Path], directory: Path, translate_text: Callable[[str], str]
) -> dict[str, bytes]:
    """Read run or score files, and apply `translate_text` to their text or safetensors metadata.

    Returns:
        The new content of each file, by its path relative to `directory`.
    """
    contents = {}
    for path in paths:
        if path.suffix == ".safetensors":
            tensors, metadata = atomic_io.load_tensors(path)
            content = atomic_io.serialize_tensors(tensors, translate_text(metadata))
        else:
            text = translate_text(path.read_text(encoding="utf-8"))
            if path.name == records.RECORD_FILE:  # The record's checksum must cover the new paths.
                text = records.serialize_record(json.loads(text))
            content = text.encode()
        contents[path.relative_to(directory).as_posix()] = content
    return contents

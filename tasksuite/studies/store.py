"""Access to the runs and score files in a study's output directory."""

import json
from dataclasses import dataclass
from pathlib import Path

from tasksuite.core import atomic_io
from tasksuite.core.versions import get_library_version
from tasksuite.runs import migrations, records
from tasksuite.runs.records import Record
from tasksuite.scoring.results import Results
from tasksuite.studies.jobs import Evaluation, Job
from tasksuite.studies.score_files import decode_results, encode_results


@dataclass(frozen=True)
class StudyStore:
    """The `runs/` and `scores/` subdirectories of `directory`."""

    directory: Path

    def get_run_directory(self, job: Job) -> Path:
        """Return the directory of the job's run, which need not exist."""
        return self.directory / "runs" / str(job.run_name)

    def read_record(self, job: Job) -> Record | None:
        """Return the record of the job's run, or None if the job trains nothing or the record is unreadable."""
        if job.run_name is None:
            return None
        try:
            return records.read_record(self.get_run_directory(job))
        except ValueError:
            return None

    def list_training_seconds(self, jobs: list[Job]) -> list[float]:
        """Return the training time of each of `jobs` that has a stored run."""
        return [record.seconds for record in map(self.read_record, jobs) if record]

    def get_score_path(self, evaluation: Evaluation) -> Path:
        """Return the path of the evaluation's score file, which need not exist."""
        return self.directory / "scores" / f"{evaluation.key}.safetensors"

    def list_score_files(self) -> list[Path]:
        """Return all score files, excluding partly written ones."""
        return [path for path in self.directory.glob("scores/*.safetensors") if not path.name.startswith(".")]

    def save_scores(self, evaluation: Evaluation, results: Results) -> None:
        """Write the evaluation's score file atomically."""
        tensors, metadata = encode_results(results)
        atomic_io.save_tensors(self.get_score_path(evaluation), tensors, json.dumps(metadata))

    def has_scores(self, evaluation: Evaluation) -> bool:
        """Return whether the evaluation's score file exists and is intact."""
        try:
            atomic_io.load_tensors(self.get_score_path(evaluation))
        except atomic_io.CorruptFileError:
            return False
        return True

    def load_scores(self, evaluation: Evaluation) -> Results | None:
        """Return the scores, labelled if another library version computed them, or None if missing or corrupt."""
        path = self.get_score_path(evaluation)
        try:
            tensors, metadata = atomic_io.load_tensors(path)
        except atomic_io.CorruptFileError:
            return None
        results = decode_results(tensors, json.loads(metadata), evaluation.cell)
        version = atomic_io.read_metadata(path).get("version", migrations.FORMAT_1_VERSION)
        return results if version == get_library_version() else results.label_version(version)

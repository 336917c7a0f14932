"""Tables of the programs that learners infer in program-induction families."""

from collections.abc import Iterator

import torch

from tasksuite.core.rng import Stream
from tasksuite.predictions import Deterministic
from tasksuite.protocol import PROGRAM, get_solved_episodes
from tasksuite.protocol.metrics import compute_task_scores, get_metrics
from tasksuite.protocol.priors import Language
from tasksuite.protocol.runner import play
from tasksuite.scoring.scorer import use_eval_mode
from tasksuite.studies.benchmarks import Benchmark
from tasksuite.studies.cell_results import CellResult, select_grid_cells
from tasksuite.studies.executor import build_candidate, train_or_load_run
from tasksuite.studies.store import StudyStore
from tasksuite.studies.tables import Column, Table, TableRow

_MAX_LISTED_EPISODES = 12
_COLUMNS = (
    Column("Episode", "The index of the test episode."),
    Column("Hidden", "The true program."),
    Column("Found", "The program that the learner inferred."),
    Column("Answer", "Right if the inferred program gives the true output, even if it is a different program."),
)


def build_program_tables(benchmark: Benchmark, cells: list[CellResult], store: StudyStore) -> Iterator[Table]:
    """Yield a table of the inferred programs of each learner that has any."""
    default_cells = select_grid_cells(cells, benchmark.default_size)
    if benchmark.has_rewards or not default_cells:
        return
    if benchmark.family.spec.secret != PROGRAM:
        return
    for cell in default_cells:
        rows = _list_inferred_programs(cell, store)
        if rows:
            caption = "The true and the inferred program of the first episodes."
            yield Table.create(f"{benchmark.name}: programs of {cell.display_name}", caption, _COLUMNS, rows)


def _list_inferred_programs(cell: CellResult, store: StudyStore) -> list[TableRow]:
    """Run the cell's first seed again on the first episodes. A learner that infers no programs gives no rows."""
    job = cell.jobs[0]
    record = store.read_record(job)
    if job.run_name and not (record and record.finished):
        return []
    evaluation = next(evaluation for evaluation in job.evaluations if evaluation.cell_id == cell.id)
    learner = build_candidate(job, evaluation, train_or_load_run(job, store)).learner.cpu()
    indices = torch.arange(min(_MAX_LISTED_EPISODES, evaluation.episode_count))
    episode, true_programs = get_solved_episodes(evaluation.cell, evaluation.split, indices)
    with use_eval_mode(learner):
        transcript = play(learner, episode, Stream.of("evaluation", indices).keys)
    spec = evaluation.cell.spec
    language = spec.prior
    prediction = transcript.predictions[0]
    if not (isinstance(language, Language) and isinstance(prediction, Deterministic) and prediction.program.shape[-1]):
        return []
    scores = compute_task_scores(get_metrics(spec)[0], transcript)
    rows: list[TableRow] = []
    for index, (true_program, inferred_program) in enumerate(zip(true_programs, prediction.program[:, 0], strict=True)):
        verdict = "right" if scores[index] == 1 else "wrong"
        rows.append([index, language.text(true_program), language.text(inferred_program) or "none", verdict])
    return rows

"""The command line. Each command calls one public function, which is imported only when the command runs."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import tasksuite as ts
from tasksuite.core.errors import DivergedError, UsageError
from tasksuite.core.terminal import print_message, print_result
from tasksuite.core.versions import get_library_version

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

FamilyName = Annotated[
    str, typer.Argument(metavar="FAMILY", help="A registered name, file.py:name, or the path of your data.")
]
PredictorSource = Annotated[
    str, typer.Argument(metavar="RUN|LEARNER", help="A run, a learner that needs no training, or a saved predictor.")
]
Ways = Annotated[str | None, typer.Option(metavar="SIZES", help="Classes or arms per task: 5, 2,5,20 or 2:10.")]
Shots = Annotated[str | None, typer.Option(metavar="SIZES", help="Support examples or rollouts: 5, 1,5 or 1:10.")]
Split = Annotated[str, typer.Option(help="train, val or test. Your own data also have the split all.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON to standard output.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Set family.KEY, learner.KEY or train.KEY; see `list NAME`. Repeatable."
    ),
]
Episodes = Annotated[int, typer.Option(help="Number of episodes for each combination of ways and shots.")]
Steps = Annotated[int | None, typer.Option(help="Number of training steps. The default is the recipe's.")]
CodeFiles = Annotated[list[Path] | None, typer.Option(help="A Python file that the run may execute. Repeatable.")]
RayAddress = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the jobs on this Ray cluster, or `auto`.")]
Workers = Annotated[int | None, typer.Option(help="Number of parallel jobs. The default is one for each core.")]


def _parse_settings(settings: list[str] | None, flag: str = "--set") -> dict[str, Any]:
    """Parse `KEY=VALUE` arguments. A repeated key overrides under `--set`, and adds values to a sweep."""
    options: dict[str, Any] = {}
    for setting in settings or []:
        key, separator, value = (part.strip() for part in setting.partition("="))
        if not separator:
            raise UsageError(f"{flag} takes KEY=VALUE, as in train.lr=0.001; got {setting!r}.")
        if key in options and flag != "--set":
            value = f"{options[key] or 'none'},{value}"
        options[key] = None if value.lower() in ("none", "null") else value
    return options


def _print_report(report: Any, as_json: bool) -> None:
    """Print an object that has a `records` method, as JSON or as its own table."""
    print_result(json.dumps(report.records(), indent=2) if as_json else report)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"tasksuite {get_library_version()}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Meta-learning tasks and learners on one episode protocol."""


@app.command("list")
def list_names(
    name: Annotated[str | None, typer.Argument(help="A family, a learner, or `train`.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List families, learners and compatible pairs, or the options of one NAME."""
    if name is None:
        _print_report(ts.catalogue(), as_json)
        return
    from tasksuite.evaluation.option_help import describe_name

    _print_report(describe_name(name), as_json)


@app.command()
def show(
    source: Annotated[str, typer.Argument(metavar="FAMILY|RUN", help="A family, your data, or a run directory.")],
    out: Annotated[Path, typer.Option(help="The figure to write: .png, .pdf or .svg, or .gif to animate rollouts.")],
    learner: Annotated[str | None, typer.Option(help="A run, or a learner that needs no training, to answer.")] = None,
    split: Annotated[str | None, typer.Option(help="Default: test with a learner, else the first split.")] = None,
    index: Annotated[int, typer.Option(help="The index of the episode.")] = 0,
    ways: Ways = None,
    shots: Shots = None,
    settings: Settings = None,
    code: CodeFiles = None,
) -> None:
    """Plot an episode, with a learner's predictions or its rollouts before and after adaptation."""
    options = _parse_settings(settings)
    ts.show(
        source, out, learner=learner, split=split, index=index, ways=ways, shots=shots, options=options, code=code or ()
    )
    print_message(f"Saved {out}")


@app.command()
def train(
    family: FamilyName,
    learner: Annotated[str, typer.Argument(metavar="LEARNER", help="A registered name, or file.py:name.")],
    out: Annotated[Path, typer.Option(help="The run directory. Repeating the command resumes the run.")],
    steps: Steps = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the initial weights and the training episodes.")] = None,
    ways: Ways = None,
    shots: Shots = None,
    settings: Settings = None,
    code: CodeFiles = None,
    extend: Annotated[
        Path | None, typer.Option(metavar="RUN", help="A finished run to continue to --steps in all. It is only read.")
    ] = None,
) -> None:
    """Meta-train a learner. With several ways or shots, the training episodes vary over them."""
    from tasksuite.training import distributed

    options = _parse_settings(settings)
    run = ts.train(
        family,
        learner,
        out,
        steps=steps,
        seed=seed,
        ways=ways,
        shots=shots,
        options=options,
        code=code or (),
        extend=extend,
    )
    if distributed.get_rank() == 0:
        print_message(f"Saved {out}, with the weights of step {run.record.best_step}.")


@app.command("eval")
def evaluate(
    source: Annotated[str, typer.Argument(metavar="RUN|LEARNER", help="A run, or a learner that needs no training.")],
    family: Annotated[str | None, typer.Option(help="The family to evaluate on. The default is the run's.")] = None,
    split: Split = "test",
    episodes: Episodes = 1000,
    ways: Ways = None,
    shots: Shots = None,
    settings: Settings = None,
    code: CodeFiles = None,
    all_metrics: Annotated[
        bool, typer.Option("--all-metrics", help="Also report calibration, the normalized score and diagnostics.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a run on a grid of ways and shots, with 95% confidence intervals."""
    results = ts.evaluate(
        source,
        family,
        split=split,
        ways=ways,
        shots=shots,
        episodes=episodes,
        all_metrics=all_metrics,
        options=_parse_settings(settings),
        code=code or (),
    )
    _print_report(results, as_json)
    if as_json:
        for note in results.notes:
            print_message(note)


def _validate_prediction_paths(query: Path | None, out: Path | None, save: Path | None, export: Path | None) -> None:
    from tasksuite.inference.answers import validate_answers_path
    from tasksuite.inference.export import validate_export_path
    from tasksuite.inference.predictor_file import validate_predictor_path

    if query is None and (out or not (save or export)):
        raise UsageError("Give --query to predict, or --save or --export without --out to store only the predictor.")
    if query and not query.exists():
        raise UsageError(f"There is no file or directory {query}, which --query names.")
    if export and save and export.resolve() == save.resolve():
        raise UsageError(f"--export and --save are both {save}. Give the program and the predictor separate paths.")
    if out and save and out.resolve() == save.resolve():
        raise UsageError(f"--out and --save are both {out}. Give the predictions and the predictor separate paths.")
    if out:
        validate_answers_path(out)
    if save:
        validate_predictor_path(save)
    if export:
        validate_export_path(export)


@app.command()
def predict(
    source: PredictorSource,
    support: Annotated[Path | None, typer.Option(help="Labelled examples: class directories, or a table.")] = None,
    query: Annotated[Path | None, typer.Option(help="Inputs to predict: a directory, an image or a table.")] = None,
    unlabelled: Annotated[Path | None, typer.Option(help="Unlabelled examples: a directory or a table.")] = None,
    classes: Annotated[str | None, typer.Option(help="For zero-shot: class names, as in cat,dog, or a table.")] = None,
    save: Annotated[Path | None, typer.Option(help="Store the adapted predictor in this file.")] = None,
    export: Annotated[Path | None, typer.Option(help="Write a torch.export program to this .pt2 file.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new .csv file for predictions, or a directory for masks.")] = None,
    family: Annotated[str | None, typer.Option(help="Without a run: the family whose file layout to read.")] = None,
    settings: Settings = None,
    code: CodeFiles = None,
    as_json: JsonFlag = False,
) -> None:
    """Adapt to your examples, and predict in your own class names or units."""
    _validate_prediction_paths(query, out, save, export)
    options = _parse_settings(settings)
    predictor = ts.adapt(
        source, support, unlabelled=unlabelled, classes=classes, family=family, options=options, code=code or ()
    )
    if out and not out.suffix and not isinstance(predictor.learner.spec.targets, ts.Outline):
        raise UsageError(f"--out must be a new .csv file, because these predictions are not masks; got {out}.")
    answers = predictor.predict(query) if query else None
    messages = list(predictor.notes)
    if export:  # It is first, so that nothing is written if the predictor cannot be exported.
        predictor.export(export)
    if save:
        predictor.save(save)
    if answers and out:
        answers.save(out)
    if answers and (as_json or not out):
        _print_report(answers, as_json)
    if answers and (as_json or out):  # Only the printed table includes its own notes.
        messages += answers.notes
    messages += [f"Saved {path}" for path in (export, save, out) if path]
    for message in messages:
        print_message(message)


@app.command()
def generate(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run that was trained on a generation family.")],
    support: Annotated[Path, typer.Option(help="A directory of images or tunes, class directories, or a table.")],
    out: Annotated[Path, typer.Option(help="A figure (.png, .pdf or .svg); for tunes, a .mid file or a directory.")],
    count: Annotated[int, typer.Option(help="Number of samples for each class.")] = 8,
    tries: Annotated[
        int, typer.Option(help="Number of candidates for each sample. The one that best predicts the support is kept.")
    ] = 1,
    seed: Annotated[int, typer.Option(help="Seeds the sampling.")] = 0,
    settings: Settings = None,
    code: CodeFiles = None,
) -> None:
    """Generate new examples that resemble yours."""
    options = _parse_settings(settings)
    ts.generate(run, support, out, count=count, tries=tries, seed=seed, options=options, code=code or ())
    print_message(f"Saved {out}")


@app.command()
def teach(
    source: PredictorSource,
    port: Annotated[int, typer.Option(help="The port to listen on. The default is any free port.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page in your browser.")] = True,
    settings: Settings = None,
    code: CodeFiles = None,
) -> None:
    """Serve a local web page on which you define classes by drawing, upload or camera."""
    ts.teach(source, port=port, browser=browser, options=_parse_settings(settings), code=code or ())


def _exit_with_outcome(outcome: ts.Outcome) -> NoReturn:
    print_result(outcome)
    raise typer.Exit(1 if outcome.failures else 0)


@app.command()
def compare(
    families: Annotated[list[str], typer.Argument(metavar="FAMILY...", help="Families, or mixtures such as a+b.")],
    learners: Annotated[str, typer.Option(metavar="A,B|all", help="The learners to compare.")],
    out: Annotated[Path, typer.Option(help="The study directory. Results that it already holds are reused.")],
    seeds: Annotated[int | None, typer.Option(help="Number of training runs for each learner. Default: 1.")] = None,
    steps: Steps = None,
    episodes: Episodes = 1000,
    ways: Ways = None,
    shots: Shots = None,
    unlabelled: Annotated[str | None, typer.Option(metavar="SIZES", help="Unlabelled test items per class.")] = None,
    distractors: Annotated[str | None, typer.Option(metavar="SIZES", help="Distractor classes in tests.")] = None,
    split: Split = "test",
    settings: Settings = None,
    sweep: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Train once for each value.")] = None,
    test_sweep: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Test once for each value.")] = None,
    choose: Annotated[bool, typer.Option("--choose", help="Select each sweep's value on validation.")] = False,
    transfer: Annotated[bool, typer.Option("--transfer", help="Test each run on the other families too.")] = False,
    test_on: Annotated[list[str] | None, typer.Option(metavar="FAMILY", help="A family for testing only.")] = None,
    freeze: Annotated[bool, typer.Option("--freeze", help="Also write the test episodes to files.")] = False,
    workers: Workers = None,
    ray: RayAddress = None,
) -> None:
    """Train and test learners on the same episodes, and write a report. The exit status is 1 if a job fails."""
    outcome = ts.compare(
        families,
        learners,
        out,
        seeds=seeds,
        steps=steps,
        episodes=episodes,
        ways=ways,
        shots=shots,
        unlabelled=unlabelled,
        distractors=distractors,
        split=split,
        options=_parse_settings(settings),
        sweep=_parse_settings(sweep, "--sweep"),
        test_sweep=_parse_settings(test_sweep, "--test-sweep"),
        choose=choose,
        transfer=transfer,
        test_on=test_on or (),
        freeze=freeze,
        workers=workers,
        ray=ray,
    )
    _exit_with_outcome(outcome)


@app.command("run")
def run_study(
    study: Annotated[Path, typer.Argument(metavar="STUDY.toml", help="A study file.")],
    out: Annotated[Path | None, typer.Option(help="The study directory. The default is runs/STUDY.")] = None,
    workers: Workers = None,
    ray: RayAddress = None,
) -> None:
    """Run the study that a TOML file defines. The exit status is 1 if a job fails."""
    _exit_with_outcome(ts.run(study, out, workers=workers, ray=ray))


@app.command()
def freeze(
    family: FamilyName,
    out: Annotated[Path, typer.Option(help="The .npz file to write.")],
    split: Split = "test",
    episodes: Episodes = 1000,
    ways: Ways = None,
    shots: Shots = None,
    settings: Settings = None,
) -> None:
    """Write the episodes that `eval` uses to a file, so that other code can be evaluated on them."""
    ts.freeze(family, out, split=split, ways=ways, shots=shots, episodes=episodes, options=_parse_settings(settings))
    print_message(f"Saved {out}")


@app.command()
def check(
    name: Annotated[
        str, typer.Argument(metavar="FAMILY|LEARNER", help="A registered name, file.py:name, or the path of your data.")
    ],
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set family.KEY for a family, or learner.KEY for a learner."),
    ] = None,
) -> None:
    """Test a family or a learner against the protocol's invariants. The exit status is 1 if a check fails."""
    report = ts.check(name, _parse_settings(settings))
    print_result(report)
    raise typer.Exit(0 if report.passed else 1)


def main() -> None:
    """Run the command in `sys.argv`. The exit status is 2 for a `UsageError`, and 1 for a `DivergedError`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Tables contain ± and users' names, which a terminal may not encode.
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except (UsageError, DivergedError) as error:
        print_message(f"Error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)

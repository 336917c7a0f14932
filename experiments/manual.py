"""Generates the manual's option tables and table of compatible pairs: `python experiments/manual.py [--gallery]`.

With `--gallery` it also plots the gallery, from synthetic data where a family would read third-party data.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import tasksuite as ts
from tasksuite.applied import midi
from tasksuite.core.option_docs import OptionDescription, describe_options
from tasksuite.evaluation.option_help import describe_learner
from tasksuite.families.user_data.family import UserDataFamily
from tasksuite.protocol import get_base_family
from tasksuite.studies.definition import Study
from tasksuite.training.recipe import Recipe
from tasksuite.wrappers.chain import get_wrapper_options
from tasksuite.wrappers.options import WrapperOptions

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
GENERATED_NOTICE = "`python experiments/manual.py` generates this page."
GALLERY_POLICIES = {"bandit": "thompson"} | dict.fromkeys(
    ("navigation", "dark-room", "control", "tabular-mdp"), "oracle"
)
OptionIndex = dict[tuple[str, str], str]  # (name, description) -> default


def format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def format_table(rows: Iterable[Iterable[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def render_pairs_page() -> str:
    """Families with the same compatible learners share a column, and learners with the same families share a row."""
    catalogue = ts.catalogue()
    compatibility_by_family = defaultdict(list)
    for pair in catalogue.pairs:
        compatibility_by_family[pair["family"]].append(pair["runs"])
    families_by_column = defaultdict(list)
    for family, column in compatibility_by_family.items():
        families_by_column[tuple(column)].append(family)
    learners_by_row = defaultdict(list)
    for learner, row in zip(catalogue.learners, zip(*families_by_column, strict=True), strict=True):
        learners_by_row[row].append(learner["name"])

    column_count = len(families_by_column)
    rows = [["Learners", *map(str, range(1, column_count + 1))], ["---", *[":-:"] * column_count]]
    for row, names in learners_by_row.items():
        rows.append([format_names(names), *("✓" if is_compatible else "" for is_compatible in row)])
    legend = "".join(
        f"{number}. {format_names(names)}\n" for number, names in enumerate(families_by_column.values(), 1)
    )
    return (
        f"# Compatible pairs\n\n{GENERATED_NOTICE} `tasksuite list` gives the reason for each incompatible pair.\n"
        "A compatible pair does not necessarily perform well: each family's page names its learners. The columns are\n"
        "the groups of families below, with their default options. `zero-shot` needs `family.descriptions`, and\n"
        f"`active-protonet` runs wherever `family.active` is set.\n\n{format_table(rows)}\n{legend}"
    )


def format_option_table(options: Iterable[OptionDescription]) -> str:
    rows = [["Option", "Default", "Description"], ["---"] * 3]
    rows += [
        [f"`{name}`", f"`{default}`" if default else "", text.replace("|", r"\|")] for name, default, text in options
    ]
    return format_table(rows)


def format_option_section(
    heading: str, introduction: str, options: list[OptionDescription], described_options: OptionIndex
) -> str:
    """Format a table of the options that no earlier section describes, and name the others.

    Args:
        heading: The Markdown heading.
        introduction: The first paragraph.
        options: All options of the section's subject.
        described_options: The default of each (name, description) that a shared section has given.
    """
    new_options = [option for option in options if (option.name, option.description) not in described_options]
    changed_defaults = [
        f"{option.name}={option.default}"
        for option in options
        if described_options.get((option.name, option.description), option.default) != option.default
    ]
    paragraphs = [heading, introduction]
    if changed_defaults:
        paragraphs.append(f"Different defaults of shared options: {format_names(changed_defaults)}.")
    if new_options:
        paragraphs.append(format_option_table(new_options).rstrip())
    return "\n\n".join(paragraphs)


def format_entry_section(
    entry: dict[str, Any], options: list[OptionDescription], previous_options: OptionIndex, shared_options: OptionIndex
) -> str:
    """Format the section of a family or learner. Of the options of previous entries, it gives only the defaults."""
    repeated_keys = previous_options.keys() - shared_options.keys()
    repeated_options = [option for option in options if (option.name, option.description) in repeated_keys]
    introduction = entry["summary"]
    if repeated_options:
        defaults = format_names(f"{option.name}={option.default}" for option in repeated_options)
        introduction += f"\n\nOptions that are described above, with their defaults here: {defaults}."
    other_options = [option for option in options if option not in repeated_options]
    return format_option_section(f"### `{entry['name']}`", introduction, other_options, shared_options)


def index_options(options: Iterable[OptionDescription]) -> OptionIndex:
    return {(option.name, option.description): option.default for option in options}


def select_options(options: Any, base_class: type) -> list[OptionDescription]:
    """Describe the options of the instance `options` that `base_class` declares."""
    return [option for option in describe_options(options) if option.name in base_class.__dataclass_fields__]


def list_family_sections() -> list[str]:
    pool_family = ts.family("glyphs")
    common_options = select_options(pool_family, ts.Family)
    pool_options = select_options(pool_family, ts.PoolFamily)
    reward_options = select_options(ts.family("tabular-mdp"), ts.Interactive)
    common_index = index_options(common_options)
    shared_index = index_options(reward_options) | index_options(pool_options)
    wrapper_options = describe_options(WrapperOptions())
    data_options = [option for option in describe_options(UserDataFamily()) if option.name != "path"]
    sections = [
        "## Families\n\nKeys start with `family.`. A family has the shared options of its kind, and its own.",
        format_option_section("### All families", "Every family has these options.", common_options, {}),
        format_option_section(
            "### Classification families", "For families that sample classes from a pool.", pool_options, common_index
        ),
        format_option_section("### RL families", "For all environments.", reward_options, common_index),
        format_option_section("### Wrappers", "For every family that they apply to.", wrapper_options, {}),
        format_option_section("### Your own data", "For a path, or data in memory.", data_options, shared_index),
    ]
    shared_index |= index_options(wrapper_options)
    described_options: OptionIndex = {}
    for entry in ts.catalogue().families:
        family = ts.family(entry["name"])
        options = describe_options(get_base_family(family))
        base_names = {option.name for option in options}
        options += [option for option in describe_options(get_wrapper_options(family)) if option.name not in base_names]
        sections.append(format_entry_section(entry, options, described_options, shared_index))
        described_options |= index_options(options)
    return sections


def list_learner_sections() -> list[str]:
    sections = [
        "## Learners\n\nKeys start with `learner.`. Each option is described under the first learner that has it."
    ]
    described_options: OptionIndex = {}
    for entry in ts.catalogue().learners:
        options = describe_learner(entry["name"]).options
        sections.append(format_entry_section(entry, options, described_options, {}))
        described_options |= index_options(options)
    return sections


def render_options_page() -> str:
    study_options = [option for option in describe_options(Study()) if option.name != "options"]
    sections = [
        f"# Options\n\n{GENERATED_NOTICE} `tasksuite list NAME` prints the same for one family or learner.\n"
        "Set an option with `--set KEY=VALUE`, or with `options={KEY: VALUE}` in Python. The recipe of a family and\n"
        "learner may override the defaults of `train.*` and `learner.*`.",
        format_option_section("## Training", "Keys start with `train.`.", describe_options(Recipe()), {}),
        *list_family_sections(),
        *list_learner_sections(),
        format_option_section("## Study files", "These are top-level keys of a study's TOML file.", study_options, {}),
    ]
    return "\n\n".join(sections) + "\n"


PAGE_RENDERERS = {"reference/pairs.md": render_pairs_page, "reference/options.md": render_options_page}


def write_ratings(directory: Path, rng: np.random.Generator) -> None:
    genres = ["Comedy", "Horror", "Western"]
    movie_rows = [
        f"{movie},{genres[movie % 3]} no. {movie} ({1960 + movie % 60}),{genres[movie % 3]}\n" for movie in range(120)
    ]
    rating_rows = [
        f"{user},{movie},{5 if (movie - user) % 3 == 0 else 2},{rng.integers(999)}\n"
        for user in range(9)
        for movie in range(120)
    ]
    (directory / "movies.csv").write_text("movieId,title,genres\n" + "".join(movie_rows))
    (directory / "ratings.csv").write_text("userId,movieId,rating,timestamp\n" + "".join(rating_rows))


def write_graded_programs(path: Path) -> None:
    template = '"def total(x):\n    {0} = {1}\n    for n in x:\n        {0} += n\n    return {0}"'
    rows = [
        f"{question},{template.format(variable, initial_value)},{1 - initial_value}\n"
        for question in "ABC"
        for variable in "stuvwz"
        for initial_value in (0, 1)
    ]
    path.write_text("question,program,The sum starts at zero.\n" + "".join(rows))


def write_tunes(directory: Path, rng: np.random.Generator) -> None:
    for index in range(80):
        pitches = (30 + rng.integers(-2, 3, 24).cumsum()).clip(0)
        durations = rng.choice([5, 5, 9], 24)
        tune = torch.from_numpy(np.stack([pitches, durations], 1))
        path = directory / f"book {index % 10}" / f"{index}.mid"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(midi.encode_tunes(tune[None]))


def plot_gallery(data_directory: Path) -> None:
    rng = np.random.default_rng(0)
    write_ratings(data_directory, rng)
    write_graded_programs(data_directory / "marks.csv")
    write_tunes(data_directory, rng)
    default_names = ("glyphs", "sinusoid", "gp", "density-2d", "karel", *GALLERY_POLICIES)
    families = {name: ts.family(name) for name in default_names} | {
        "unlabelled": ts.family("glyphs", unlabelled=2, distractors=2),
        "active": ts.family("glyphs", active=3),
        "generation": ts.family("glyphs", generate=True, shots=4),
        "pose": ts.family("pose", objects="glyphs"),
        "segmentation": ts.family("segmentation", objects="glyphs"),
        "cold-start": ts.family("cold-start", data=data_directory),
        "code-feedback": ts.family("code-feedback", data=data_directory / "marks.csv", drills=0),
        "melody": ts.family("melody", data=data_directory),
    }
    for title, family in families.items():
        path = DOCS_DIRECTORY / "gallery" / f"{title}.png"
        path.unlink(missing_ok=True)
        policy = GALLERY_POLICIES.get(title)
        ts.show(family, path, learner=policy, index=2 if policy else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gallery", action="store_true", help="Also plot the gallery's figures.")
    arguments = parser.parse_args()
    for page, render_page in PAGE_RENDERERS.items():
        (DOCS_DIRECTORY / page).write_text(render_page(), encoding="utf-8")
    if arguments.gallery:
        with TemporaryDirectory() as data_directory:
            plot_gallery(Path(data_directory))


if __name__ == "__main__":
    main()

"""Resolution of family and learner names. A module is imported only when one of its names is resolved."""

import inspect
import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.metadata import entry_points
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, TypeGuard

from tasksuite.core import module_loader
from tasksuite.core.errors import UsageError, create_unknown_name_error

Kind = Literal["family", "learner", "sampler"]

# The `module:attribute` of each registered name. Plug-ins and `register` add to it.
TARGETS: dict[Kind, dict[str, str]] = {
    "family": {
        "omniglot": "tasksuite.families.omniglot:Omniglot",
        "omniglot-hard": "tasksuite.families.omniglot:OmniglotHard",
        "omniglot-semi": "tasksuite.families.omniglot:OmniglotSemi",
        "omniglot-active": "tasksuite.families.omniglot:OmniglotActive",
        "omniglot-generation": "tasksuite.families.omniglot:OmniglotGeneration",
        "glyphs": "tasksuite.families.glyphs:Glyphs",
        "mnist": "tasksuite.families.mnist:Mnist",
        "cifar-fs": "tasksuite.families.cifar:CifarFS",
        "fc100": "tasksuite.families.cifar:FC100",
        "mini-imagenet": "tasksuite.families.imagenet:MiniImageNet",
        "mini-imagenet-semi": "tasksuite.families.imagenet:MiniImageNetSemi",
        "tiered-imagenet": "tasksuite.families.imagenet:TieredImageNet",
        "aircraft": "tasksuite.families.meta_dataset:Aircraft",
        "textures": "tasksuite.families.meta_dataset:Textures",
        "flowers": "tasksuite.families.meta_dataset:Flowers",
        "sinusoid": "tasksuite.families.curves:Sinusoid",
        "line": "tasksuite.families.curves:Line",
        "sine-line": "tasksuite.families.curves:SineLine",
        "gp": "tasksuite.families.gp:GaussianProcess",
        "polynomial": "tasksuite.families.polynomial:Polynomial",
        "pose": "tasksuite.families.pose:Pose",
        "density-2d": "tasksuite.families.density:Density",
        "segmentation": "tasksuite.applied.segmentation:Segmentation",
        "cold-start": "tasksuite.applied.cold_start:ColdStart",
        "code-feedback": "tasksuite.applied.code_feedback:CodeFeedback",
        "melody": "tasksuite.applied.melody:Melody",
        "karel": "tasksuite.environments.karel.family:Karel",
        "bandit": "tasksuite.environments.bandit:Bandit",
        "tabular-mdp": "tasksuite.environments.tabular:TabularMdp",
        "navigation": "tasksuite.environments.navigation:Navigation",
        "dark-room": "tasksuite.environments.dark_room:DarkRoom",
        "control": "tasksuite.environments.control:Control",
        "cheetah": "tasksuite.environments.cheetah:Cheetah",
        "metaworld": "tasksuite.environments.meta_world:MetaWorld",
    },
    "learner": {
        "protonet": "tasksuite.agents.metric.protonet:ProtoNet",
        "soft-kmeans": "tasksuite.agents.metric.protonet:ProtoNet",
        "soft-kmeans-cluster": "tasksuite.agents.metric.soft_kmeans:SoftKMeansWithCluster",
        "soft-kmeans-masked": "tasksuite.agents.metric.soft_kmeans:MaskedSoftKMeans",
        "active-protonet": "tasksuite.agents.metric.active:ActiveProtoNet",
        "siamese": "tasksuite.agents.metric.siamese:SiameseNetwork",
        "matching": "tasksuite.agents.metric.matching:MatchingNetwork",
        "relation": "tasksuite.agents.metric.relation:RelationNetwork",
        "imp": "tasksuite.agents.metric.imp:IMP",
        "gnn": "tasksuite.agents.metric.gnn:GNN",
        "hallucinator": "tasksuite.agents.metric.hallucinator:Hallucinator",
        "zero-shot": "tasksuite.agents.metric.zero_shot:ZeroShotProtoNet",
        "simpleshot": "tasksuite.agents.transductive.simpleshot:SimpleShot",
        "tim": "tasksuite.agents.transductive.tim:TIM",
        "alpha-tim": "tasksuite.agents.transductive.tim:AlphaTIM",
        "laplacianshot": "tasksuite.agents.transductive.laplacianshot:LaplacianShot",
        "pt-map": "tasksuite.agents.transductive.pt_map:PTMAP",
        "maml": "tasksuite.agents.gradient.maml:MAML",
        "fomaml": "tasksuite.agents.gradient.maml:MAML",
        "reptile": "tasksuite.agents.gradient.reptile:Reptile",
        "meta-sgd": "tasksuite.agents.gradient.meta_sgd:MetaSGD",
        "anil": "tasksuite.agents.gradient.anil:ANIL",
        "boil": "tasksuite.agents.gradient.boil:BOIL",
        "maml-plus-plus": "tasksuite.agents.gradient.maml_plus_plus:MAMLPlusPlus",
        "proto-maml": "tasksuite.agents.gradient.proto_maml:ProtoMAML",
        "meta-lstm": "tasksuite.agents.gradient.meta_lstm:MetaLSTM",
        "leo": "tasksuite.agents.gradient.leo:LEO",
        "recurrent": "tasksuite.agents.memory.recurrent:Recurrent",
        "rl2": "tasksuite.agents.memory.recurrent:Recurrent",
        "transformer": "tasksuite.agents.memory.transformer:Transformer",
        "snail": "tasksuite.agents.memory.snail:SNAIL",
        "mann": "tasksuite.agents.memory.mann:MANN",
        "sgdstore": "tasksuite.agents.memory.sgdstore:SGDStore",
        "anp": "tasksuite.agents.pooling.anp:ANP",
        "cnp": "tasksuite.agents.pooling.cnp:CNP",
        "unconditional": "tasksuite.agents.pooling.cnp:CNP",
        "attention": "tasksuite.agents.pooling.attention:AttentionPixelCNN",
        "neural-statistician": "tasksuite.agents.pooling.statistician:NeuralStatistician",
        "ridge": "tasksuite.agents.linear.ridge:Ridge",
        "logistic": "tasksuite.agents.linear.logistic:Logistic",
        "guided": "tasksuite.agents.dense.guided:Guided",
        "karel-search": "tasksuite.agents.programs.search:ProgramSearch",
        "karel-synthesis": "tasksuite.agents.programs.synthesis:ProgramSynthesis",
        "finetune": "tasksuite.agents.baselines.pretraining:Finetune",
        "pretrain-nearest": "tasksuite.agents.baselines.pretraining:PretrainNearest",
        "scratch": "tasksuite.agents.baselines.scratch:Scratch",
        "hausdorff": "tasksuite.agents.baselines.hausdorff:Hausdorff",
        "random": "tasksuite.agents.reference.random:Random",
        "foreground": "tasksuite.agents.reference.foreground:Foreground",
        "mean": "tasksuite.agents.reference.mean:Mean",
        "nearest": "tasksuite.agents.reference.nearest:Nearest",
        "copy": "tasksuite.agents.reference.grid_baselines:Copy",
        "common-change": "tasksuite.agents.reference.grid_baselines:CommonChange",
        "kde": "tasksuite.agents.reference.kde:KDE",
        "posterior": "tasksuite.agents.reference.posterior:Posterior",
        "greedy": "tasksuite.agents.reference.greedy:Greedy",
        "ucb": "tasksuite.agents.reference.ucb:UCB",
        "gittins": "tasksuite.agents.reference.gittins:Gittins",
        "thompson": "tasksuite.agents.reference.thompson:Thompson",
        "optimal": "tasksuite.agents.reference.optimal:Optimal",
        "psrl": "tasksuite.agents.reference.psrl:PSRL",
        "oracle": "tasksuite.agents.reference.oracle:Oracle",
    },
    "sampler": {},
}
ENTRY_POINT_GROUPS: dict[Kind, str] = {
    "family": "tasksuite.families",
    "learner": "tasksuite.learners",
    "sampler": "tasksuite.samplers",
}
HUBS = ("hf", "timm", "torchvision")
USER_MODULE_PREFIX = module_loader.MODULE_PREFIX
# The learner options that a name implies.
PRESETS: dict[str, dict[str, Any]] = {
    "fomaml": {"first_order": True},
    "soft-kmeans": {"refine": 1},
    "unconditional": {"remember": False},
}


_MAX_PLUS_SIGNS_IN_PATH = 7


def register(kind: Kind, name: str, target: str) -> None:
    """Register a family, learner or sampler under a short name, for this process.

    Args:
        kind: "family", "learner" or "sampler".
        name: The name by which commands and functions refer to it.
        target: Its import path, as in `package.module:Class`.

    Raises:
        UsageError: If `name` is registered for another target.
    """
    registered_target = TARGETS[kind].setdefault(name, target)
    if registered_target != target:
        raise UsageError(f"The {kind} name {name!r} is already registered for {registered_target}. Choose another.")


def _register_plugins() -> None:
    """Register the installed entry points. One whose name is taken is registered as `package.name`."""
    installed_entry_points = entry_points()
    for kind, group in ENTRY_POINT_GROUPS.items():
        for entry_point in sorted(installed_entry_points.select(group=group), key=attrgetter("name", "value")):
            name = entry_point.name
            if name in TARGETS[kind]:
                package = entry_point.module.partition(".")[0]
                name = f"{package}.{name}"
            TARGETS[kind].setdefault(name, f"{entry_point.module}:{entry_point.attr}")


_register_plugins()


def is_user_code_loaded() -> bool:
    """Return whether a user's Python file or a plug-in has been imported."""
    targets = [target for kind_targets in TARGETS.values() for target in kind_targets.values()]
    plugin_modules = {target.partition(":")[0] for target in targets if not target.startswith("tasksuite.")}
    return any(name.startswith(USER_MODULE_PREFIX) or name in plugin_modules for name in sys.modules)


def is_pretrained_name(backbone: object) -> TypeGuard[str]:
    """Return whether `backbone` names a pretrained model, as `hf:NAME`, `timm:NAME` or `torchvision:NAME` does."""
    return isinstance(backbone, str) and ":" in backbone and backbone.partition(":")[0] in HUBS


def get_model_directory(backbone: object) -> Path | None:
    """Return the local directory that `hf:PATH` or `timm:PATH` names, or None for any other backbone."""
    if not is_pretrained_name(backbone):
        return None
    hub, _, model_name = backbone.partition(":")
    directory = Path(model_name).expanduser()
    return directory.resolve() if model_name and hub != "torchvision" and directory.is_dir() else None


def get_reference_file(reference: object) -> Path | None:
    """Return the file of a `file.py:name` reference, or None if `reference` has another form."""
    if not isinstance(reference, str):
        return None
    file_name = reference.rpartition(":")[0]
    return Path(file_name).expanduser() if file_name.endswith(".py") else None


def load_reference(reference: str) -> Any:
    """Return the object that `file.py:name` names. The file is executed again only if it or a local import changed.

    Raises:
        UsageError: If the file or the name does not exist.
    """
    file = get_reference_file(reference)
    if file is None or not file.is_file():
        raise UsageError(f"There is no file {str(file)!r}. Write path/to/file.py:name.")
    name = reference.rpartition(":")[2]
    namespace = vars(module_loader.load_module(file))
    if name not in namespace:
        public_names = (key for key in namespace if not key.startswith("_"))
        raise create_unknown_name_error(f"name in {file}:", name, public_names)
    return namespace[name]


def resolve_name(kind: Kind, name: str) -> Any:
    """Return the class or function that a registered name or a `file.py:name` reference identifies.

    Raises:
        UsageError: If the name is unknown, or its plug-in cannot be imported.
    """
    if get_reference_file(name):
        return load_reference(name)
    if name not in TARGETS[kind]:
        raise create_unknown_name_error(kind, name, TARGETS[kind])
    module_name, _, attribute = TARGETS[kind][name].partition(":")
    try:
        return attrgetter(attribute)(import_module(module_name))
    except Exception as error:  # A plug-in can raise anything, and must not break the other names.
        if module_name.startswith("tasksuite."):
            raise
        raise UsageError(
            f"The {kind} {name} cannot be loaded from {module_name} ({type(error).__name__}: {error}). "
            "Repair or uninstall that package."
        ) from None


def list_loadable_names(kind: Kind) -> list[str]:
    """List the registered names, except those of plug-ins that cannot be imported."""
    names = []
    for name in TARGETS[kind]:
        with suppress(UsageError):
            resolve_name(kind, name)
            names.append(name)
    return names


def get_name(kind: Kind, definition: Any) -> str:
    """Return the name that `resolve_name` maps to a class or function, or its qualified name if it has no file."""
    for name, target in TARGETS[kind].items():
        module_name, _, attribute = target.partition(":")
        if getattr(sys.modules.get(module_name), attribute, None) is definition:
            return name
    with suppress(OSError, TypeError, KeyError, AttributeError):  # It was defined in a notebook or at a prompt.
        file = Path(inspect.getfile(definition)).resolve(strict=True)
        if Path(sys.modules[definition.__module__].__file__ or "").resolve() == file:
            return f"{file}:{definition.__qualname__}"
    return str(definition.__qualname__)


def _is_existing_path(name: str) -> bool:
    """Return whether `name`, which contains a `+`, is one existing path or a reference to one existing file."""
    file = get_reference_file(name)
    # `os.path` returns False for a name that is too long, or that has a null byte.
    if file is None:
        return os.path.exists(name)  # noqa: PTH110
    return "+" not in name.rpartition(":")[2] and os.path.isfile(file)  # noqa: PTH113


def split_mixture_name(name: str) -> list[str]:
    """Split a name such as `omniglot+bandit` into its families. A `+` inside an existing path does not split it."""
    segments = name.split("+")
    member_names = []
    while segments:
        lengths = range(min(len(segments), _MAX_PLUS_SIGNS_IN_PATH + 1), 1, -1)
        segment_count = next((length for length in lengths if _is_existing_path("+".join(segments[:length]))), 1)
        member_names.append("+".join(segments[:segment_count]).strip())
        del segments[:segment_count]
    return member_names


def make_absolute(value: Any) -> Any:
    """Make the path in `file.py:name` or in a local pretrained model absolute. Other values are unchanged."""
    model_directory = get_model_directory(value)
    if model_directory:
        return f"{value.partition(':')[0]}:{model_directory}"
    file = get_reference_file(value)
    return f"{file.resolve()}:{value.rpartition(':')[2]}" if file else value


def get_display_name(name: str) -> str:
    """Return `name` as results display it, without the parent directories of any path."""
    return "+".join(Path(member_name).name for member_name in split_mixture_name(name))

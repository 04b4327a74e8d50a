"""The choices of `--algorithm`, the options that each accepts, and the estimators that they create."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import stagewise
from stagewise.cli.console import InputError

TASKS = ("classification", "regression")
DEFAULT_ALGORITHM = "auto"
CLUSTER_ALGORITHM = "newton"
LOCAL_ALGORITHMS = ("auto", "gam")  # these cannot be distributed
OFFSET_ALGORITHMS = ("newton", "gbdt")
DEFAULTS = {"rounds": 200, "depth": 3}
_MIN_TIME_LIMIT_SECONDS = 1e-6  # `time_limit` must be positive, and any positive value gives a model

type Options = Mapping[str, tuple[str, ...] | Callable[[], list[str]] | None]
"""Accepted options by name, each with its choices, a function that lists them, or None for any value."""


def _list_losses(**attributes: bool) -> list[str]:
    """Return the names of the registered losses that have these `attributes`. This imports Numba."""
    from stagewise.objectives.losses import LOSSES

    return [
        name
        for name, loss in LOSSES.items()
        if all(getattr(loss, attribute) == value for attribute, value in attributes.items())
    ]


def read_loss_names() -> list[str]:
    """Return the names for the help of `--loss`. They come from the source, since importing it is slow."""
    spec: Any = find_spec("stagewise.objectives.losses")
    names = re.findall(r'^@register_loss\(\s*"(\w+)"', spec.loader.get_source(spec.name), re.MULTILINE)
    return list(dict.fromkeys([*_R2_LOSSES, *names]))


# The parameter that each option sets, on the estimator or on its tree.
_ESTIMATOR_PARAMETERS = {
    "rounds": "n_estimators",
    "learning_rate": "learning_rate",
    "loss": "loss",
    "alpha": "alpha",
    "power": "power",
    "subsample": "subsample",
    "target_accuracy": "target_accuracy",
    "trim": "weight_trimming",
    "trim_by": "trim_by",
    "resample": "resample",
    "time_limit": "time_limit",
    "derive": "derive",
    "interactions": "interactions",
    "pair": "interactions",
}
_TREE_PARAMETERS = {"depth": "max_depth", "criterion": "criterion"}
MODEL_OPTIONS = ("learner", *_TREE_PARAMETERS, *_ESTIMATOR_PARAMETERS)

_AUTO: Options = {"time_limit": None, "derive": None}
_GAM: Options = {"interactions": None, "pair": None}
_TREE: Options = {"rounds": None, "learning_rate": None, "learner": ("tree",), "depth": None}
_TREE_OR_LINEAR: Options = {**_TREE, "learner": ("tree", "linear")}
_REWEIGHTING: Options = {"target_accuracy": None, "trim": None, "trim_by": ("weight", "rows")}
_ADABOOST: Options = {
    **_TREE,
    "criterion": ("gini", "entropy", "error"),
    **_REWEIGHTING,
    "resample": ("weighted", "balanced"),
}
_GENTLE: Options = {**_ADABOOST, **_TREE_OR_LINEAR}
_R2_LOSSES = "linear", "square", "exponential"  # fixed by Drucker (1997), and not gradient losses
_R2: Options = {**_TREE_OR_LINEAR, "criterion": ("squared_error",), "loss": _R2_LOSSES}
_LOGIT: Options = {**_TREE_OR_LINEAR, **_REWEIGHTING, "resample": ("weighted",)}
_GRADIENT: Options = {**_TREE_OR_LINEAR, "subsample": None}
_GBDT_CLASSIFIER: Options = {**_GRADIENT, "loss": partial(_list_losses, is_classification=True)}
_GBDT_REGRESSOR: Options = {
    **_GRADIENT,
    "loss": partial(_list_losses, is_classification=False),
    "alpha": None,
    "power": None,
}
# Without a second derivative, newton would silently run as gbdt.
_list_newton_losses = partial(_list_losses, is_twice_differentiable=True)
_NEWTON_CLASSIFIER: Options = {**_GRADIENT, "loss": partial(_list_newton_losses, is_classification=True)}
_NEWTON_REGRESSOR: Options = {
    **_GRADIENT,
    "loss": partial(_list_newton_losses, is_classification=False),
    "power": None,
}


@dataclass(frozen=True)
class TaskSpec:
    """How an algorithm performs one task.

    Attributes:
        estimator: The name of a public estimator class.
        options: The options that the algorithm accepts for this task.
        parameters: The constructor arguments that select the algorithm.
    """

    estimator: str
    options: Options
    parameters: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Algorithm:
    """A choice of `--algorithm`.

    Attributes:
        title: The name that the summary prints.
        learning_rate: The default, chosen for the default rounds and depth. None if it tunes all three.
        classification, regression: None for an unsupported task.
    """

    title: str
    learning_rate: float | None
    classification: TaskSpec | None = None
    regression: TaskSpec | None = None

    @property
    def tasks(self) -> dict[str, TaskSpec]:
        """The supported tasks by name."""
        return {task: spec for task in TASKS if (spec := getattr(self, task))}

    @property
    def defaults(self) -> dict[str, Any]:
        """A new dictionary of default values by option name."""
        return {} if self.learning_rate is None else DEFAULTS | {"learning_rate": self.learning_rate}

    def accepts_settings(self, settings: Mapping[str, Any]) -> bool:
        """Return whether some task accepts every option in `settings`, with its value."""
        return any(_find_settings_error("", [spec], settings) is None for spec in self.tasks.values())


_adaboost = partial(TaskSpec, "AdaBoostClassifier")
ALGORITHMS = {
    "auto": Algorithm(
        "AutoBoost", None, TaskSpec("AutoBoostClassifier", _AUTO), TaskSpec("AutoBoostRegressor", _AUTO)
    ),
    "adaboost": Algorithm("AdaBoost", 1, _adaboost(_ADABOOST), TaskSpec("AdaBoostRegressor", _R2)),
    "real": Algorithm("Real AdaBoost", 1, _adaboost(_ADABOOST, {"algorithm": "SAMME.R"})),
    "gentle": Algorithm("Gentle AdaBoost", 0.3, _adaboost(_GENTLE, {"algorithm": "gentle"})),
    "mh": Algorithm("AdaBoost.MH", 0.3, _adaboost(_ADABOOST, {"algorithm": "MH"})),
    "logit": Algorithm("LogitBoost", 0.1, TaskSpec("LogitBoostClassifier", _LOGIT)),
    "l2": Algorithm("L2Boosting", 0.1, regression=TaskSpec("L2BoostRegressor", _TREE_OR_LINEAR)),
    "gbdt": Algorithm(
        "Gradient boosting",
        0.1,
        TaskSpec("GradientBoostingClassifier", _GBDT_CLASSIFIER, {"method": "gradient"}),
        TaskSpec("GradientBoostingRegressor", _GBDT_REGRESSOR, {"method": "gradient"}),
    ),
    "newton": Algorithm(
        "Newton boosting",
        0.1,
        TaskSpec("GradientBoostingClassifier", _NEWTON_CLASSIFIER, {"method": "newton"}),
        TaskSpec("GradientBoostingRegressor", _NEWTON_REGRESSOR, {"method": "newton"}),
    ),
    "gam": Algorithm(
        "GAMBoost", None, TaskSpec("GAMBoostClassifier", _GAM), TaskSpec("GAMBoostRegressor", _GAM)
    ),
}


def list_choices(option: str) -> list[str]:
    """Return every choice of `option` that some algorithm accepts."""
    specs = [spec for algorithm in ALGORITHMS.values() for spec in algorithm.tasks.values()]
    return _collect_choices(option, specs)


@dataclass(frozen=True)
class EstimatorConfig:
    """The name of an algorithm, and its settings by option name."""

    algorithm: str
    settings: Mapping[str, Any]

    @classmethod
    def from_options(cls, algorithm: str, options: Mapping[str, Any]) -> EstimatorConfig:
        """Apply the defaults to `options`, where None means unset. Raise if every task would ignore one."""
        settings = {option: value for option, value in options.items() if value is not None}
        subject = f"--algorithm {algorithm}" + " (the default)" * (algorithm == DEFAULT_ALGORITHM)
        if message := _find_settings_error(subject, ALGORITHMS[algorithm].tasks.values(), settings):
            raise InputError(f"{message} {_suggest_algorithms(algorithm, settings)}")
        if "trim_by" in settings and not settings.get("trim"):
            raise InputError("--trim-by has no effect without --trim. Add one, such as --trim 0.1.")
        if "alpha" in settings and settings.get("loss") not in (names := _list_losses(uses_alpha=True)):
            alternatives = " or ".join(f"--loss {name}" for name in reversed(names))
            raise InputError(f"--alpha has no effect without {alternatives}.")
        if "power" in settings and settings.get("loss") != "tweedie":
            raise InputError("--power has no effect without --loss tweedie.")
        if "pair" in settings and "interactions" in settings:
            raise InputError("--interactions chooses pairs, but --pair gives them. Pass only one.")
        defaults = ALGORITHMS[algorithm].defaults
        if settings.get("learner") == "linear":
            if flags := format_flags(option for option in _TREE_PARAMETERS if option in settings):
                raise InputError(f"--learner linear grows no trees, so it does not accept {flags}.")
            del defaults["depth"]
        return cls(algorithm, defaults | settings)

    @property
    def derives_text(self) -> bool:
        """Whether the estimator derives features from the words of free text."""
        kinds = self.settings.get("derive", "all").split(",")
        return self.algorithm == "auto" and ("all" in kinds or "text" in kinds)

    def scale_time_limit(self, fraction: float = 1.0, elapsed_seconds: float = 0.0) -> EstimatorConfig:
        """Return a copy whose time limit, if it has one, is `fraction * (time_limit - elapsed_seconds)`."""
        if "time_limit" not in self.settings:
            return self
        seconds = max(fraction * (self.settings["time_limit"] - elapsed_seconds), _MIN_TIME_LIMIT_SECONDS)
        return replace(self, settings={**self.settings, "time_limit": seconds})

    def resolve_pairs(self, names: Sequence[str]) -> EstimatorConfig:
        """Return a copy in which the columns of each `--pair` are spelled as in the feature `names`."""
        if "pair" not in self.settings:
            return self
        from stagewise.tables.names import find_column

        pairs = [[find_column(name, names, "--pair") for name in pair] for pair in self.settings["pair"]]
        for first, second in pairs:
            if first == second:
                raise InputError(f'--pair names "{first}" twice. Name two different columns.')
        return replace(self, settings={**self.settings, "pair": pairs})

    def create_estimator(self, task: str, *, seed: int = 0, show_progress: bool = False) -> Any:
        """Return the unfitted estimator. Raise if the algorithm or a setting does not support `task`."""
        advice = "If the task is wrong, set it with --task."
        subject = f"--algorithm {self.algorithm}"
        spec = ALGORITHMS[self.algorithm].tasks.get(task)
        if spec is None:
            names = ", ".join(name for name, algorithm in ALGORITHMS.items() if task in algorithm.tasks)
            raise InputError(f"{subject} does not support {task}. These do: {names}. {advice}")
        if message := _find_settings_error(f"{task} with {subject}", [spec], self.settings):
            raise InputError(f"{message} {advice}")

        parameters = {**spec.parameters, **self._map_settings(_ESTIMATOR_PARAMETERS)}
        if parameters.get("resample") == "weighted":
            parameters["resample"] = True
        if (kinds := parameters.get("derive", "all")) != "all":
            parameters["derive"] = None if kinds == "none" else kinds.split(",")
        estimator_class = getattr(stagewise, spec.estimator)
        model = estimator_class(random_state=seed, **parameters)
        if hasattr(model, "verbose"):
            model.set_params(verbose=int(show_progress))
        if "learner" not in spec.options:
            return model
        if self.settings.get("learner") == "linear":
            return model.set_params(estimator=stagewise.Linear())
        tree_parameters = self._map_settings(_TREE_PARAMETERS)
        if "max_depth" in model.get_params():  # gradient boosting creates a binned tree from its parameters
            return model.set_params(**tree_parameters)
        return model.set_params(estimator=stagewise.Tree(**tree_parameters))

    def _map_settings(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Return the settings whose options are keys of `names`, by parameter name."""
        return {names[option]: value for option, value in self.settings.items() if option in names}


def choose_offset_algorithm(algorithm: str | None, options: Mapping[str, Any]) -> str:
    """Return `algorithm` if it takes `--offset`, or for None one that does and accepts `options`."""
    if algorithm is None:
        settings = {option: value for option, value in options.items() if value is not None}
        names = (name for name in OFFSET_ALGORITHMS if ALGORITHMS[name].accepts_settings(settings))
        if algorithm := next(names, None):
            return algorithm
        raise InputError(
            f"--offset needs --algorithm {' or '.join(OFFSET_ALGORITHMS)}, and neither accepts "
            f"{format_flags(settings)} as given."
        )
    if algorithm not in OFFSET_ALGORITHMS:
        raise InputError(
            f"--algorithm {algorithm} does not accept --offset. Use {' or '.join(OFFSET_ALGORITHMS)}."
        )
    return algorithm


def _suggest_algorithms(algorithm: str, settings: Mapping[str, Any]) -> str:
    """Return a sentence that names the algorithms that accept `settings`, which `algorithm` does not."""
    names = [name for name, candidate in ALGORITHMS.items() if candidate.accepts_settings(settings)]
    if not names:
        return f"No algorithm accepts {format_flags(settings)} together as given, so leave some out."
    verb = "add" if algorithm == DEFAULT_ALGORITHM else "change to"
    alternatives = f" (or {', '.join(names[1:])})" if len(names) > 1 else ""
    return f"To use {format_flags(settings)}, {verb} --algorithm {names[0]}{alternatives}."


def _find_settings_error(
    subject: str, specs: Collection[TaskSpec], settings: Mapping[str, Any]
) -> str | None:
    """Return a message about `subject` if none of `specs` accepts some option or value in `settings`."""
    accepted = dict.fromkeys(option for spec in specs for option in spec.options)
    if flags := format_flags(option for option in settings if option not in accepted):
        return f"{subject} does not accept {flags}. It accepts {format_flags(accepted)}."
    for option, value in settings.items():
        if (choices := _collect_choices(option, specs)) and value not in choices:
            setting = f"{format_flags([option])} {value}"
            return f"{setting} is invalid for {subject}, which accepts {', '.join(choices)}."
    return None


def _collect_choices(option: str, specs: Iterable[TaskSpec]) -> list[str]:
    """Return the distinct choices that `specs` accept for `option`, or [] for a numeric option."""
    entries = (spec.options.get(option) or () for spec in specs)
    return list(dict.fromkeys(name for entry in entries for name in (entry() if callable(entry) else entry)))


def format_flags(options: Iterable[str]) -> str:
    """Return option names as a comma-separated list of flags, such as `--rounds, --trim-by`."""
    return ", ".join("--" + option.replace("_", "-") for option in options)

"""Storage of other libraries' estimators as one skops archive, and the policy on which types may load."""

import gc
import io
import pkgutil
import sys
import zipfile
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.model.serialization.container import ModelFileError, require_valid

# NumPy and SciPy are not trusted as a whole: numpy.load reads pickles, and numpy.memmap writes files.
_TRUSTED_CLASS_PREFIXES = "sklearn.", "scipy.sparse.", "scipy.interpolate.", "scipy.spatial."
_TRUSTED_FUNCTION_PREFIXES = "sklearn.feature_selection.", "sklearn.metrics."
_TRUSTED_NAMES = (
    "numpy.dtype",
    "scipy._lib.array_api_compat.numpy._aliases.asarray",  # referenced by splines
    "sklearn.utils.validation.check_array",  # referenced by trees with categorical_features
)
_EXCLUDED_SUBMODULES = {"tests", "conftest", "externals", "datasets", "_build_utils", "_testing"}


def _import_skops(contents: str) -> Any:
    try:
        import skops.io
    except ImportError:
        raise ModelFileError(
            f"The model contains {contents}, which needs the package skops. "
            'Install it with: pip install "stagewise[skops]"'
        ) from None
    return skops.io


def serialize_objects(objects: list[Any]) -> NDArray[np.uint8]:
    """Return the bytes of a skops archive of `objects`."""
    type_names = ", ".join(sorted({type(instance).__name__ for instance in objects}))
    skops = _import_skops(type_names)
    try:
        archive = skops.dumps(objects)
        untrusted = skops.get_untrusted_types(data=archive)
    except Exception as error:  # the objects' own methods may raise anything
        raise ModelFileError(f"skops cannot store {type_names}: {error}. Use pickle.") from error
    if lambdas := [name for name in untrusted if "<lambda>" in name]:
        raise ModelFileError(f"The function {lambdas[0]} has no importable name. Define it with def.")
    return np.frombuffer(archive, np.uint8)


def deserialize_objects(array: NDArray[Any], trusted: Iterable[Any]) -> list[Any]:
    """Load the archive in `array` if each of its types is trusted by skops, by default or by `trusted`."""
    skops, archive = _import_skops("a weak learner from another library"), array.tobytes()
    allowed = {item if isinstance(item, str) else f"{item.__module__}.{item.__name__}" for item in trusted}
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as zip_file:
            uncompressed_size = sum(entry.file_size for entry in zip_file.infolist())
        require_valid(uncompressed_size <= len(archive), "the skops archive must not be compressed")
        untrusted = skops.get_untrusted_types(data=archive)
        if rejected := [name for name in untrusted if name not in allowed and not _is_trusted(name)]:
            raise ModelFileError(
                f"The model contains types that could execute arbitrary code: {', '.join(rejected)}. "
                f"If you trust the file, load it in Python with trusted={rejected!r}."
            )
        objects = list(skops.loads(archive, trusted=untrusted))
    except ModelFileError:
        raise
    except Exception as error:  # the objects' own methods may raise anything
        raise ModelFileError(f"skops cannot load the weak learners: {error}") from error
    _check_sklearn_trees(objects)
    return objects


def _is_trusted(name: str) -> bool:
    """Return whether the qualified `name` is defined in a trusted package, and not merely imported there."""
    module, _, attribute = name.rpartition(".")
    if name in _TRUSTED_NAMES:
        return True
    if not f"{module}.".startswith(_TRUSTED_CLASS_PREFIXES) or _EXCLUDED_SUBMODULES & set(module.split(".")):
        return False
    resolved = pkgutil.resolve_name(f"{module}:{attribute}")
    is_allowed = isinstance(resolved, type) or module.startswith(_TRUSTED_FUNCTION_PREFIXES)
    return is_allowed and getattr(resolved, "__module__", None) == module


def _check_sklearn_trees(objects: list[Any]) -> None:
    """Validate the indices of each scikit-learn tree in `objects`, since its traversal checks no bounds."""
    if (
        tree_module := sys.modules.get("sklearn.tree._tree")
    ) is None:  # loading a tree would have imported it
        return
    for instance in _iterate_reachable(objects):
        if isinstance(tree := getattr(instance, "__dict__", {}).get("tree_"), tree_module.Tree):
            require_valid(0 < tree.node_count <= tree.capacity, "tree_.node_count is out of range")
            splits = np.flatnonzero(tree.children_left != -1)
            for children in (tree.children_left[splits], tree.children_right[splits]):
                is_in_range = (splits < children) & (children < tree.node_count)
                require_valid(is_in_range, "a child node is outside its tree")
            features, feature_count = tree.feature[splits], min(tree.n_features, instance.n_features_in_)
            require_valid((features >= 0) & (features < feature_count), "tree_.feature is out of range")


def _iterate_reachable(root: Any) -> Iterator[Any]:
    """Yield each object that `root` references, transitively, except classes, modules and functions."""
    stack, visited = [root], {}
    while stack:
        instance = stack.pop()
        if id(instance) in visited or isinstance(instance, type | ModuleType | FunctionType):
            continue
        visited[id(instance)] = instance  # the reference keeps its id from being reused
        yield instance
        is_object_array = isinstance(instance, np.ndarray) and instance.dtype == object
        stack += list(instance.flat) if is_object_array else gc.get_referents(instance)

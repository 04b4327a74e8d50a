"""Interaction constraints: which features a node may split on, given those of its ancestors."""

from stagewise.runtime.kernel import kernel
from stagewise.runtime.span import Ints
from stagewise.tree.nodes import NodeTable
from stagewise.tree.parameters import TreeParameters


@kernel
def list_allowed_features(parameters: TreeParameters, nodes: NodeTable, index: int, out: Ints) -> int:
    """List the features that node ``index`` may split on in ``out`` (n_features long). Return the count."""
    records, sources, groups = nodes.records, parameters.interaction_sources, parameters.interaction_groups
    for feature in range(len(out)):  # until the last loop, `out` holds whether each feature is allowed
        out[feature] = len(sources) == 0

    if parameters.max_interaction_order:
        first, second, node = -1, -1, index
        while node:
            node = records[node].parent
            source = sources[records[node].feature]
            first, second = (source, second) if first in (-1, source) else (first, source)
        is_open = (first >= 0) + (second >= 0) < parameters.max_interaction_order
        for feature in range(len(out)):
            out[feature] = is_open or sources[feature] == first or sources[feature] == second

    for word in range(len(groups[0]) if len(sources) else 0):
        common_groups, node = -1, index
        while node:
            node = records[node].parent
            common_groups &= groups[sources[records[node].feature], word]
        for feature in range(len(out)):
            out[feature] |= groups[sources[feature], word] & common_groups != 0

    count = 0
    for feature in range(len(out)):
        if out[feature]:
            out[count], count = feature, count + 1
    return count

"""Groups of leaves whose SHAP values `shap_patterns` computes together.

SHAP values are linear in the leaf outputs, so a tree's values are the sum of those of its groups of leaves.
"""

import numpy as np

from stagewise.analysis.shap_traversal import Trees
from stagewise.runtime.kernel import kernel
from stagewise.runtime.span import Bytes, Ints, to_int64
from stagewise.runtime.struct import Struct

_MIN_GROUP_LEAVES = 4  # fewer leaves are faster to traverse for every row than to look up


class LeafGroups(Struct):
    """Group g has ``nodes[starts[g] : starts[g + 1]]``, which are its leaves and their ancestors."""

    nodes: Ints
    starts: Ints
    trees: Ints  # by group
    has_missing: Bytes  # by feature
    max_key_count: int  # no group has more possible patterns
    is_remaining: Bytes  # by node: whether its subtree has an active leaf that is in no group


class _Workspace(Struct):
    """The arrays of `_fill_groups`. They are indexed by node, except for ``split_counts``, by feature."""

    is_active: Bytes
    parents: Ints
    leaves: Ints
    is_member: Bytes
    split_counts: Ints


def group_leaves(trees: Trees, is_active: Bytes, has_missing: Bytes, max_key_count: int) -> LeafGroups:
    """Group the leaves in the mask ``is_active``. Keys have 16 bits, which bounds ``max_key_count``."""
    node_count = len(trees.nodes)
    workspace = _Workspace(
        is_active=is_active,
        parents=np.full(node_count, -1, np.int64),
        leaves=np.empty(node_count, np.int64),
        is_member=np.zeros(node_count, np.uint8),
        split_counts=np.zeros(len(has_missing), np.int64),
    )
    leaf_count = _list_leaves(trees, workspace)
    max_group_count = leaf_count // _MIN_GROUP_LEAVES + 1
    groups = LeafGroups(
        nodes=np.empty(node_count + max_group_count * int(trees.nodes["depth"].max()), np.int64),
        starts=np.zeros(max_group_count, np.int64),
        trees=np.empty(0, np.int64),
        has_missing=has_missing,
        max_key_count=max_key_count,
        is_remaining=np.zeros(node_count, np.uint8),
    )
    groups.starts = groups.starts[: _fill_groups(trees, workspace, groups, leaf_count) + 1]
    groups.trees = np.searchsorted(trees.roots, groups.nodes[groups.starts[:-1]], "right") - 1
    return groups


@kernel
def _list_leaves(trees: Trees, workspace: _Workspace) -> int:
    """Fill in ``parents``, and the active ``leaves`` in depth-first order. Return the number of those."""
    nodes, parents, count = trees.nodes, workspace.parents, 0
    for tree in range(len(trees.roots)):
        node = trees.roots[tree]
        while node >= 0:
            left = to_int64(nodes[node].left)
            if left != node:
                parents[left] = parents[left + 1] = node
                node = left
                continue
            if workspace.is_active[node]:
                workspace.leaves[count], count = node, count + 1
            while parents[node] >= 0 and nodes[parents[node]].left != node:
                node = parents[node]
            node = node + 1 if parents[node] >= 0 else -1  # the right sibling
    return count


@kernel
def _fill_groups(trees: Trees, workspace: _Workspace, groups: LeafGroups, leaf_count: int) -> int:
    """Fill in the ``nodes``, ``starts`` and ``is_remaining`` of ``groups``, and return their number.

    A group is the longest run of one tree's leaves that has at most ``max_key_count`` possible patterns.
    """
    nodes, members, starts = trees.nodes, groups.nodes, groups.starts
    parents, leaves = workspace.parents, workspace.leaves
    is_member, split_counts = workspace.is_member, workspace.split_counts
    first = group_count = 0
    while first < leaf_count:
        stop, end, accepted_end, key_count = first, starts[group_count], 0, 1.0
        while stop < leaf_count:
            node = leaves[stop]
            while node >= 0 and not is_member[node]:
                members[end], is_member[node], feature = node, 1, nodes[node].tile_row
                if nodes[node].category_set >= 0:
                    key_count *= 2
                elif nodes[node].left != node:
                    radix = split_counts[feature] + 1 + groups.has_missing[feature]
                    key_count = key_count * (radix + 1) / (radix if split_counts[feature] else 1)
                    split_counts[feature] += 1
                end, node = end + 1, parents[node]
            is_next_tree = node < 0 and stop > first
            if is_next_tree or key_count > groups.max_key_count:
                break
            stop, accepted_end = stop + 1, end
        for index in range(starts[group_count], end):
            is_member[members[index]], split_counts[nodes[members[index]].tile_row] = 0, 0
        if stop - first >= _MIN_GROUP_LEAVES:
            first, group_count = stop, group_count + 1
            starts[group_count] = accepted_end
            continue
        first, node = first + 1, leaves[first]
        while node >= 0:
            groups.is_remaining[node], node = 1, parents[node]
    return group_count

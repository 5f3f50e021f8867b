"""Finding the variables that are independent because they have no common ancestor.

Along an expression's leftmost branch, each operand introduces its new variables given its shared
ones, like a node of a Bayesian network given its parents. An operand that shares no variable is a
root. Sets of variables that descend from no common root are independent in every interpretation.
"""

from collections.abc import Hashable, Iterable

from relcomp.expressions.expression import Expression


class Ancestry:
    """The roots that each variable of an expression descends from, as a bit mask."""

    def __init__(self, expression: Expression) -> None:
        *inner, first = expression.leftmost_branch
        self._roots: dict[Hashable, int] = dict.fromkeys(first.frame, 1)
        last_root_bit = 1
        for node in reversed(inner):
            assert node.right is not None
            # `node.shared` would take quadratic time on a long sequence.
            frame = node.right.frame
            shared = [variable for variable in frame if variable in self._roots]
            roots = self._get_roots(shared) or (last_root_bit := 2 * last_root_bit)
            self._roots.update(dict.fromkeys(frame.difference(shared), roots))

    def _get_roots(self, variables: Iterable[Hashable]) -> int:
        roots = 0
        for variable in variables:
            roots |= self._roots[variable]
        return roots

    def partition_variables(
        self, variables: Iterable[Hashable], targets: Iterable[Hashable]
    ) -> list[list[Hashable]]:
        """Partition `variables` into independent groups.

        Only the first group, which may be empty, can depend on `targets`.
        """
        related: list[Hashable] = []
        groups_by_roots: dict[int, list[Hashable]] = {}
        target_roots = self._get_roots(targets)
        for variable in variables:
            group_roots, group = self._roots[variable], [variable]
            if groups_by_roots:
                for roots in [key for key in groups_by_roots if key & group_roots]:
                    group_roots |= roots
                    group += groups_by_roots.pop(roots)
            if group_roots & target_roots:
                target_roots |= group_roots
                related += group
            else:
                groups_by_roots[group_roots] = group
        return [related, *groups_by_roots.values()]

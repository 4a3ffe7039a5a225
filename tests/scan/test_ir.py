"""Equal nodes are one object, for as long as anything uses them."""

import weakref

from fastrnn.graph.ir import apply_elementwise, make_leaf


def test_a_live_node_stays_unique_while_dead_ones_are_freed():
    leaf = make_leaf("input", 0, (3,))
    live = apply_elementwise("add", leaf, 0.125)
    argument = weakref.ref(apply_elementwise("tanh", apply_elementwise("add", leaf, 0.375)).args[0])
    for index in range(100_000):
        apply_elementwise("add", leaf, 1.125 + index)
    assert apply_elementwise("add", make_leaf("input", 0, (3,)), 0.125) is live
    assert argument() is None

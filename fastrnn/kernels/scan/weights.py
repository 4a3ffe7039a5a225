"""Packing the weights for a pass, and adding up their gradients after it."""

from fastrnn.codegen.jit import inline_function, native_function
from fastrnn.codegen.values import Matrix
from fastrnn.codegen.view import align_view, broadcast_row, make_null_view, make_strided_view
from fastrnn.kernels.gemm.product import copy, pack
from fastrnn.kernels.rows import partition_range, sum_dense
from fastrnn.kernels.scan.layout import Job, Task, WeightBlock

STRIP_ROWS = 64  # of a total, which stay in cache from their sum until their copy


@inline_function
def get_weight_block(job: Job, weight: WeightBlock) -> Matrix:
    block = job.weights[weight.source][weight.first_row :, weight.first_column :]
    return block.T if job.plan.code.is_backward and not weight.is_vector else block


@native_function
def pack_weights(task: Task, index: int) -> None:
    """Each thread of a group packs its own blocks, or several threads share the packing for all groups."""
    job, plan, code = task.job, task.job.plan, task.job.plan.code
    packed = align_view(job.workspace)[task.group * plan.own_weights :]
    partition = code.partitions[index if plan.own_weights else 0]
    task_count, task_index = (1, 0) if plan.own_weights else (plan.packing_tasks, index)
    for k in range(partition.weight_count):
        weight = partition.weights[k]
        target, source = broadcast_row(packed[weight.packed :]), get_weight_block(job, weight)
        if not weight.is_vector:
            pack(code.runtime, weight.K, weight.N, target, source, task_count, task_index)
        elif task_index == 0:
            copy(code.runtime, 1, weight.N, target, source, target if weight.is_addend else make_null_view(target))


@native_function
def reduce_gradients(task: Task, index: int) -> None:
    """Add up some rows of the totals of all row partitions, in their order, and write them to the caller's arrays."""
    job, plan, code = task.job, task.job.plan, task.job.plan.code
    for k in range(code.reduction_count):
        gradient = code.reductions[k]
        first_total = align_view(job.workspace)[plan.totals + gradient.total :]
        totals = make_strided_view(first_total, plan.totals_size, gradient.total_stride, 1)
        first, stop = partition_range(gradient.K, plan.reduction_tasks, index)
        while first < stop:
            rows, target = (
                min(STRIP_ROWS, stop - first),
                job.gradients[gradient.source][first:, gradient.first_column :],
            )
            for row_partition in range(1, plan.row_partitions if gradient.is_first else 1):
                for i in range(first, first + rows):
                    sum_dense(gradient.N, totals[0, i], totals[0, i], totals[row_partition, i])
            addend = target if job.adds_gradients else make_null_view(target)
            copy(code.runtime, rows, gradient.N, target, totals[0, first:], addend)
            first += rows

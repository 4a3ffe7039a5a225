"""Random steps, options and schedules against PyTorch's autograd."""

from tests.scan.random_graphs import check_random_cases


def test_random_graphs():
    check_random_cases(25, derandomize=True)

"""A pytest plugin that keeps `make test-triton` quick. FULL=1 leaves it out."""

import collections

import pytest

# These take the interpreter longest, and reach no kernel that the others miss.
LEFT_OUT = (
    "fuzzed",
    "gradcheck",
    "every_width",
    "small_steps",
    "random_equations",
    "frequent_id_is_summed",
)
# Of these, one case in so many runs. The steps are chosen to vary every parameter.
STEPS = {
    "test_a_bad_id_is_named_where_the_caller_put_it": 3,
    "test_any_function_gives_what_the_dense_gradient_would": 2,
    "test_collection_equals_one_bag_per_table": 5,
    "test_dtypes_promote": 7,
    "test_each_class_against_numpy": 2,
    "test_looked_up_rows_get_the_dense_update_and_others_none": 3,
    "test_random_calls": 4,
    "test_random_calls_copy_the_right_bits": 4,
    "test_random_calls_give_the_right_gradient": 4,
    "test_random_shapes_and_strides": 3,
    "test_rounding_keeps_values_that_need_none": 2,
}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    kept, dropped, seen = [], [], collections.Counter()
    for item in items:
        name = item.originalname
        is_due = seen[item.path, name] % STEPS.get(name, 1) == 0
        seen[item.path, name] += 1
        (kept if is_due and not any(part in name for part in LEFT_OUT) else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept

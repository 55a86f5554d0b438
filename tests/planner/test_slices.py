import pytest

from meshrun.configs import InputError
from meshrun.planner.cluster import compilable
from meshrun.planner.slices import parse_tpus


@pytest.mark.parametrize(
    ("text", "shape", "slices"),
    [("v5p:512", (8, 8, 8), 1), ("v6e:512", (16, 16), 2), ("v4:6144", (12, 16, 16), 2)],
)
def test_chips_make_as_few_slices_as_they_can(text, shape, slices):
    assert (parse_tpus(text).shape, parse_tpus(text).slices) == (shape, slices)


@pytest.mark.parametrize("text", ["tpu-v5e:16", "TPUv5e:16", "V5E:16"])
def test_a_chip_has_the_names_that_it_has_for_plan(text, plan):
    assert parse_tpus(text) == parse_tpus(plan("--on", text)["on"]) == parse_tpus("v5e:16")


@pytest.mark.parametrize(
    ("googles", "ours"),
    [
        ("v6e-64", "v6e:64"),
        ("v5litepod-16", "v5e:16"),
        ("TPU-v5e-16", "v5e:16"),
        ("v4-64", "v4:32"),
        ("v5p-128", "v5p:64"),
        ("tpu7x-128", "7x:64"),
    ],
)
def test_googles_accelerator_types_serve_plan_compile_and_launch(googles, ours, plan):
    assert plan("--on", googles)["on"] == ours
    assert compilable(googles) == parse_tpus(googles) == parse_tpus(ours)
    assert parse_tpus(googles, slices=2) == parse_tpus(ours, slices=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v5e:100", "v5e:64 and v5e:128"),
        ("v6:8", "Did you mean v6e"),
        ("h100:8", "needs a TPU"),
        ("v4", "how many"),
        ("v5p-7", "counts cores, and a v5p chip has 2"),
        ("v6e-0", "how many"),
        ("h100-8", "how many"),
    ],
)
def test_hardware_that_does_not_exist_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_tpus(text)

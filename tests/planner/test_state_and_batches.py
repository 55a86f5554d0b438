"""What an average of the weights and a batch schedule add to a plan."""

import pytest

GIB = 2**30
LAYOUT = ["llama3-8b", "mesh={data: 4, fsdp: 16}", "--on", "h100:64", "--keep-layout"]
SCHEDULE = "data.batch_size={0: 64, 1000: 256}"


@pytest.mark.parametrize(
    ("key", "shards"),
    [("step.remat=full", 16), ("step.shard_optimizer=true", 64), ("step.offload_optimizer=true", 16)],
)
def test_an_average_is_a_float32_copy_on_the_device_and_in_checkpoints(plan, key, shards):
    without, with_it = (
        plan(*LAYOUT, key, f"optimizer.ema={ema}", "--tokens", "1B") for ema in ("null", 0.99)
    )
    copy = 4 * without["parameters"]
    assert with_it["memory_gib"] - without["memory_gib"] == pytest.approx(copy / shards / GIB)
    assert with_it["checkpoint_gb"] - without["checkpoint_gb"] == pytest.approx(copy / 1e9)
    assert without["step_seconds"] < with_it["step_seconds"] < 1.01 * without["step_seconds"]


def test_a_schedule_has_the_largest_batchs_memory_and_the_time_of_each_step(plan):
    small, large = (plan(*LAYOUT, f"data.batch_size={rows}") for rows in (64, 256))
    found = plan(*LAYOUT, SCHEDULE, "--tokens", (1000 * 64 + 500 * 256) * 8192)
    assert (found["memory_gib"], found["step_seconds"]) == (large["memory_gib"], large["step_seconds"])
    seconds = 1000 * small["step_seconds"] + 500 * large["step_seconds"]
    assert found["days"] * 86_400 * found["goodput"] == pytest.approx(seconds)


def test_a_search_counts_a_schedules_tokens(plan):
    found = plan("llama3-8b", SCHEDULE, "run.steps=1500", "--on", "h100", "--budget", "1M")
    assert found["tokens"] == (1000 * 64 + 500 * 256) * 8192


def test_every_layout_divides_every_size(plan):
    for layout in plan("llama3-8b", "data.batch_size={0: 16, 10: 256}", "--on", "h100:64")["layouts"]:
        assert 16 % (layout["mesh"]["data"] * layout["mesh"]["fsdp"]) == 0


def test_a_schedule_that_no_mesh_divides_is_rounded_up_and_stays_one(plan):
    found = plan("gpt2-124m", "step.microbatches=1", "data.batch_size={0: 1, 10: 512}", "--on", "h100:512")
    assert found["overrides"][-1] == "data.batch_size={0: 128, 10: 512}"
    assert "That changes what the model learns" in " ".join(found["notes"])
